#include "data/parquet.h"

#include "base/files.h"

bt_status bt_parquet_open(const char *path, const bt_fields *fields, bt_text_reader *reader,
                          bt_error *err)
{
    bt_path program = bt_installed_path("bin/bt-parquet");
    const char *arguments[BT_FIELD_COUNT + 3] = {program.text, path}, **next = arguments + 2;
    for (bt_row_field field = 0; field < BT_FIELD_COUNT; field++)
        next += (*next = bt_fields_column(fields, field)) != NULL;
    *reader = (bt_text_reader){.path = path, .line = 1};
    return bt_stream_open_program(path, (char *const *)arguments, &reader->stream, err);
}
