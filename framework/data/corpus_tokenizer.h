/* Opens the tokenizer that data.tokenizer names. `chars` is made from the corpus itself. */
#ifndef BT_DATA_CORPUS_TOKENIZER_H
#define BT_DATA_CORPUS_TOKENIZER_H

#include "data/corpus.h"

/* As bt_tokenizer_open(), or for "chars" the sorted characters of the documents, whose own
 * tokenizer is not read. Token files among them are passed over. */
bt_status bt_corpus_tokenizer_open(const char *name, bt_documents documents, bt_tokenizer **out,
                                   bt_error *err);

#endif
