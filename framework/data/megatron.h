/* Megatron's indexed data sets: ids in NAME.bin, described by NAME.idx. */
#ifndef BT_DATA_MEGATRON_H
#define BT_DATA_MEGATRON_H

#include "data/token_file.h"

#define BT_MEGATRON_MAGIC "MMIDIDX"

/* The other file of the pair that `path` would belong to, or an empty path. */
bt_path bt_megatron_partner(const char *path);

/* Maps and describes the ids, given either file. The caller unmaps them, even after a failure. */
bt_status bt_megatron_open(const char *path, bt_token_file *file, bt_error *err);

#endif
