#include "spec/settings.h"

#include <stdlib.h>
#include <string.h>

void bt_setting_clear(bt_setting *setting)
{
    BT_EACH(word, setting->words)
        free(*word);
    free(setting->words.items);
    free(setting->weighted.items);
    json_decref(setting->tree);
    free(setting->origin);
    free(setting->folder);
    *setting = (bt_setting){0};
}

const bt_setting *bt_settings_get(const bt_settings *settings, const char *name)
{
    const bt_spec_key *key = bt_spec_key_find(name);
    const bt_setting *setting = key ? &settings->of_key[key - bt_spec_keys] : NULL;
    return setting && setting->origin ? setting : NULL;
}

const char *bt_settings_word(const bt_settings *settings, const char *name)
{
    const bt_setting *setting = bt_settings_get(settings, name);
    return setting && !setting->is_list ? setting->words.items[0] : NULL;
}

bt_status bt_settings_fill(bt_settings *settings, bt_settings *lower, const char *prefix,
                           bt_error *err)
{
    for (size_t i = 0; i < bt_spec_key_count; i++) {
        if (settings->of_key[i].origin ||
            strncmp(bt_spec_keys[i].name, prefix, strlen(prefix)) != 0)
            continue;
        settings->of_key[i] = lower->of_key[i];
        lower->of_key[i] = (bt_setting){0};
    }
    settings->bottom_layer--;
    BT_EACH(setting, lower->open) {
        if (!setting->name || strncmp(setting->name, prefix, strlen(prefix)) != 0)
            continue;
        setting->layer = settings->bottom_layer;
        if (!BT_PUSH(settings->open, *setting))
            return BT_OUT_OF_MEMORY(err);
        *setting = (bt_open_setting){0};
    }
    return BT_OK;
}

void bt_settings_unset(bt_settings *settings, const char *name)
{
    bt_setting_clear(&settings->of_key[bt_spec_key_find(name) - bt_spec_keys]);
}

void bt_settings_clear(bt_settings *settings)
{
    for (size_t i = 0; i < bt_spec_key_count; i++)
        bt_setting_clear(&settings->of_key[i]);
    BT_EACH(setting, settings->open) {
        free(setting->name);
        free(setting->origin);
        json_decref(setting->value);
    }
    free(settings->open.items);
    settings->open = (__typeof__(settings->open)){0};
}
