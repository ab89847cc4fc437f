/* Parquet files, read as the JSON Lines that bt-parquet makes of them with DuckDB. That is a
 * program of its own because conda-forge's DuckDB needs a newer libstdc++ than the one that ZeroMQ
 * and MPI have already loaded into a worker. It also decodes while the worker tokenises. */
#ifndef BT_DATA_PARQUET_H
#define BT_DATA_PARQUET_H

#include "base/text.h"
#include "data/fields.h"

/* Only the columns that can play a part are read. A line's number is its row's. The caller closes
 * the reader either way. */
bt_status bt_parquet_open(const char *path, const bt_fields *fields, bt_text_reader *reader,
                          bt_error *err);

#endif
