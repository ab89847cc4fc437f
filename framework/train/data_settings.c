#include "train/data_settings.h"

bt_status bt_data_settings_apply(const bt_spec_data *data, const char *continued,
                                 bt_tokenizer *tokenizer, bt_error *err)
{
    const bt_tokenizer_settings settings = {
        .chat_template = data->chat_template,
        .template_arguments = (const char *const *)data->chat_template_kwargs.items,
        .template_argument_count = data->chat_template_kwargs.count,
        .bos_token = data->bos_token,
        .eos_token = data->eos_token,
        .pad_token = data->pad_token,
        .stop_tokens = (const char *const *)data->stop_tokens.items,
        .stop_token_count = data->stop_tokens.count,
        .legacy = continued && bt_is_legacy_checkpoint(continued),
        .keeps_date = continued != NULL,
    };
    return bt_tokenizer_configure(tokenizer, &settings, err);
}

bt_status bt_data_settings_fields(const bt_spec_data *data, bt_fields *fields, bt_error *err)
{
    BT_TRY(err, bt_fields_read((const char *const *)data->fields.items, data->fields.count, fields,
                               err));
    fields->of_prompts = data->of_prompts;
    return BT_OK;
}
