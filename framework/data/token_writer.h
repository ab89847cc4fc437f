/* Writes a corpus's ids as .npy files, which appear whole or not at all. */
#ifndef BT_DATA_TOKEN_WRITER_H
#define BT_DATA_TOKEN_WRITER_H

#include "data/corpus.h"

/* Writes blocks until the corpus ends or the file has `enough` ids, and adds their number to
 * *tokens. A process that is killed leaves a file named `path`, some more, and ".draft". */
bt_status bt_tokens_write(bt_corpus *corpus, int64_t enough, const char *path, int64_t *tokens,
                          bt_error *err);

/* The same for a whole corpus. If it has examples, `lines_path` first gets an int64 for each
 * document: its file's index times 2^40, plus its line. */
enum { BT_LINE_BITS = 40 };
bt_status bt_tokens_write_with_lines(bt_corpus *corpus, const char *path, const char *lines_path,
                                     bt_error *err);

/* All of the documents, into one file. */
bt_status bt_tokens_write_all(bt_documents documents, const char *path, int64_t *tokens,
                              bt_error *err);

/* The same at a path that a user chose: a file there is replaced only if we wrote it. *conflicts
 * says whether another one is why it fails. */
bt_status bt_tokens_write_for_user(bt_documents documents, const char *path, int64_t *tokens,
                                   bool *conflicts, bt_error *err);

#endif
