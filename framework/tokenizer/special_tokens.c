#include "tokenizer/special_tokens.h"

#include <stdlib.h>

#include "base/files.h"
#include "tokenizer/definition.h"

typedef struct {
    const bt_bpe *bpe;
    const bt_model_files *files;
    bt_special_tokens *out;
    bool lacks_memory;
} resolver;

bool bt_token_list_has(const bt_token_list *list, int32_t id)
{
    BT_EACH(item, *list)
        if (*item == id)
            return true;
    return false;
}

static int32_t added_token(const resolver *r, const char *name)
{
    return r->bpe ? bt_bpe_added_token(r->bpe, name) : BT_NO_TOKEN;
}

static void add_id(resolver *r, bt_token_list *list, int64_t id)
{
    size_t length = 0;
    if (r->bpe && id >= 0 && id <= INT32_MAX)
        bt_bpe_name(r->bpe, (int32_t)id, &length);
    if (length && !bt_token_list_has(list, (int32_t)id))
        r->lacks_memory |= !BT_PUSH(*list, (int32_t)id);
}

static bt_status find_token(const resolver *r, const char *key, bt_var text, bool is_set,
                            int32_t *id, bt_error *err)
{
    *id = r->bpe && text.kind == BT_VAR_STRING
              ? bt_bpe_find(r->bpe, bt_path_format("%.*s", (int)text.count, text.text).text)
              : BT_NO_TOKEN;
    if (*id != BT_NO_TOKEN || !is_set || text.kind != BT_VAR_STRING)
        return BT_OK;
    return BT_FAIL(err, BT_BAD_INPUT,
                   "data.%s: the tokenizer has no token '%.*s'; name one of its added tokens", key,
                   (int)BT_MIN(text.count, 100), text.text);
}

/* The ids that generation_config.json and config.json give, in that order. Each has one or a list.
 */
static void add_config_ids(resolver *r, const char *key, bt_token_list *list)
{
    if (bt_model_files_are_legacy(r->files))
        return;
    bt_var given = bt_var_get(r->files->parsed[BT_GENERATION_CONFIG], key);
    bt_var ids = given.kind == BT_VAR_LIST ? given : bt_var_list(&given, 1);
    for (size_t i = 0; i < ids.count; i++)
        add_id(r, list, ids.items[i].kind == BT_VAR_INT ? ids.items[i].integer : BT_NO_TOKEN);
    const json_t *stored = json_object_get(r->files->settings, key);
    for (size_t i = 0; i < BT_MAX(json_array_size(stored), 1); i++)
        add_id(r, list,
               bt_json_token_id(json_is_array(stored) ? json_array_get(stored, i) : stored,
                                INT32_MAX / 2));
}

/* A config's id counts only for an added token, as transformers fills in 1 and 2 for any Llama. */
static bt_status resolve_token(resolver *r, const char *key, int32_t by_name, int32_t *id,
                               bt_error *err)
{
    bt_var text = bt_model_files_token(r->files, key);
    BT_TRY(err, find_token(r, key, text, bt_model_files_setting(r->files, key).kind, id, err));
    if (*id != BT_NO_TOKEN || text.kind == BT_VAR_NONE)
        return BT_OK;
    bt_token_list ids = {0};
    add_config_ids(r, bt_path_format("%s_id", key).text, &ids);
    *id = ids.count && bt_bpe_is_added(r->bpe, *ids.items) ? *ids.items : by_name;
    free(ids.items);
    return BT_OK;
}

/* Adds what the post-processor puts before a single text. False if it has no say in that. */
static bool add_prefix(resolver *r, const json_t *processor)
{
    const json_t *parts = json_object_get(processor, "processors"),
                 *single = json_object_get(processor, "single"), *item;
    const json_t *cls = json_array_get(json_object_get(processor, "cls"), 1);
    bool has_say = single || cls;
    size_t i;
    json_array_foreach(parts, i, item)
        has_say |= add_prefix(r, item);
    add_id(r, &r->out->prefix, bt_json_token_id(cls, INT32_MAX / 2));
    json_array_foreach(single, i, item) {
        const char *name =
            json_string_value(json_object_get(json_object_get(item, "SpecialToken"), "id"));
        if (!name)
            break;
        const json_t *ids = json_object_get(
            json_object_get(json_object_get(processor, "special_tokens"), name), "ids");
        for (size_t j = 0; j < json_array_size(ids); j++)
            add_id(r, &r->out->prefix, bt_json_token_id(json_array_get(ids, j), INT32_MAX / 2));
    }
    return has_say;
}

static void resolve_prefix(resolver *r, const json_t *post_processor, int32_t by_name)
{
    bt_special_tokens *out = r->out;
    bool is_legacy = bt_model_files_are_legacy(r->files);
    bt_var adds = is_legacy ? (bt_var){0}
                            : bt_var_get(r->files->parsed[BT_TOKENIZER_CONFIG], "add_bos_token");
    out->prefixes_documents = true;
    if (bt_model_files_setting(r->files, "bos_token").kind) {
        add_id(r, &out->prefix, out->bos);
    } else if (is_legacy || !add_prefix(r, post_processor)) {
        out->prefixes_documents = adds.kind == BT_VAR_BOOL;
        add_id(r, &out->prefix,
               adds.kind != BT_VAR_BOOL ? by_name
               : adds.integer           ? out->bos
                                        : BT_NO_TOKEN);
    }
    if (out->bos == BT_NO_TOKEN && out->prefix.count)
        out->bos = *out->prefix.items;
}

bt_status bt_special_tokens_resolve(const bt_bpe *bpe, const json_t *post_processor,
                                    const bt_model_files *files, bt_special_tokens *out,
                                    bt_error *err)
{
    static const char *const eos_names[] = {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"};
    resolver r = {bpe, files, .out = out};
    int32_t named_bos = added_token(&r, "<|begin_of_text|>"), named_eos = BT_NO_TOKEN;
    for (size_t i = 0; i < BT_COUNT(eos_names) && named_eos == BT_NO_TOKEN; i++)
        named_eos = added_token(&r, eos_names[i]);
    out->prefix.count = out->stops.count = 0;
    BT_TRY(err, resolve_token(&r, "bos_token", named_bos, &out->bos, err));
    BT_TRY(err, resolve_token(&r, "eos_token", named_eos, &out->eos, err));
    BT_TRY(err, resolve_token(&r, "pad_token", BT_NO_TOKEN, &out->pad, err));
    resolve_prefix(&r, post_processor, named_bos);
    add_config_ids(&r, "eos_token_id", &out->stops);
    bool lists_named_first = out->stops.count && *out->stops.items == named_eos &&
                             bt_token_list_has(&out->stops, out->eos);
    add_id(&r, &out->stops, out->eos);
    /* Llama 3 Instruct's tokenizer names the end of a turn, and its config lists the end of a
     * document before that. */
    if (lists_named_first && !bt_model_files_setting(files, "eos_token").kind)
        out->eos = named_eos;
    out->differs_from_legacy =
        out->eos != named_eos ||
        (out->prefix.count ? out->prefixes_documents : named_bos != BT_NO_TOKEN);

    const json_t *listed = json_object_get(files->settings, "stop_tokens");
    for (size_t i = 0; i < json_array_size(listed); i++) {
        const char *text = json_string_value(json_array_get(listed, i));
        int32_t id;
        BT_TRY(err, find_token(&r, "stop_tokens", bt_var_text(text ? text : ""), true, &id, err));
        add_id(&r, &out->stops, id);
    }
    /* The ends of a document and of the built-in layouts' turns stop a model whose files leave them
     * out. */
    add_id(&r, &out->stops, named_eos);
    add_id(&r, &out->stops, added_token(&r, "<|im_end|>"));
    add_id(&r, &out->stops, added_token(&r, "<|eot_id|>"));
    return r.lacks_memory ? BT_OUT_OF_MEMORY(err) : BT_OK;
}

void bt_special_tokens_release(bt_special_tokens *tokens)
{
    free(tokens->prefix.items);
    free(tokens->stops.items);
}
