/* BOS, EOS, the pad token and the stop ids. Each comes from the spec, else from the model's files,
 * else from its usual name. */
#ifndef BT_TOKENIZER_SPECIAL_TOKENS_H
#define BT_TOKENIZER_SPECIAL_TOKENS_H

#include "tokenizer/bpe.h"
#include "tokenizer/model_files.h"

/* Start it as {0}, and release it. An id is BT_NO_TOKEN where there is no such token. */
typedef struct {
    bt_token_list prefix;     /* what comes before a prompt: usually the BOS, or nothing */
    bool prefixes_documents;  /* false for a BOS that is known only by its name */
    int32_t bos, eos, pad;    /* a model may name a BOS that nothing starts with */
    bt_token_list stops;      /* generation ends at any of them */
    bool differs_from_legacy; /* documents get other tokens than from the first release */
} bt_special_tokens;

/* `bpe` is NULL for a character tokenizer, which has none. */
bt_status bt_special_tokens_resolve(const bt_bpe *bpe, const json_t *post_processor,
                                    const bt_model_files *files, bt_special_tokens *out,
                                    bt_error *err);
void bt_special_tokens_release(bt_special_tokens *tokens);

bool bt_token_list_has(const bt_token_list *list, int32_t id);

#endif
