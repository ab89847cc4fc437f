/* bt-parquet FILE [COLUMN...]: prints a Parquet file's rows as JSON Lines, in order. Of the
 * columns, it prints those that the file has, or all if it has none of them. DuckDB is optional, so
 * it is loaded here, and as its package has no header the few functions used are declared here. */
#include <dlfcn.h>
#include <fcntl.h>
#include <malloc.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/files.h"
#include "data/parquet_tool/output.h"

enum { INLINE_STRING_BYTES = 12, TYPE_VARCHAR = 17 };
enum { MAPPED_BYTES_MIN = 4 * 1000 * 1000, SPARE_HEAP_BYTES = 32 << 20 };

/* duckdb_result, which is passed by value; and duckdb_string_t. */
typedef struct {
    uint64_t unused[5];
    void *internal;
} result;

typedef struct {
    uint32_t length;
    char start[4]; /* a short string goes on through the pointer's bytes */
    const char *pointer;
} string;

/* Those that return an int return 0 on success. */
static struct {
    int (*create_config)(void **config);
    int (*set_config)(void *config, const char *name, const char *value);
    int (*open_ext)(const char *path, void **database, void *config, char **error);
    int (*connect)(void *database, void **connection);
    int (*query)(void *connection, const char *query, result *out);
    int (*prepare)(void *connection, const char *query, void **statement);
    const char *(*prepare_error)(void *statement);
    int (*bind_varchar)(void *statement, uint64_t index, const char *value);
    int (*execute_prepared_streaming)(void *statement, result *out);
    const char *(*result_error)(result *rows);
    uint64_t (*column_count)(result *rows);
    const char *(*column_name)(result *rows, uint64_t column);
    void *(*column_logical_type)(result *rows, uint64_t column);
    int (*get_type_id)(void *type);
    char *(*logical_type_get_alias)(void *type);
    void (*destroy_logical_type)(void **type);
    void (*free)(void *memory);
    uint64_t *(*vector_get_validity)(void *vector);
    void *(*fetch_chunk)(result rows);
    uint64_t (*data_chunk_get_size)(void *chunk);
    void *(*data_chunk_get_vector)(void *chunk, uint64_t column);
    void *(*vector_get_data)(void *vector);
    void (*destroy_data_chunk)(void **chunk);
} duckdb;

static bt_status load_duckdb(bt_error *err)
{
    const char *chosen = getenv("BT_DUCKDB");
    bt_path prefix = bt_installed_path("lib/blutrain/duckdb"),
            own = bt_path_format("%s/lib/libduckdb.so", prefix.text);
    void *library = dlopen(chosen                     ? chosen
                           : bt_file_exists(own.text) ? own.text
                                                      : "libduckdb.so",
                           RTLD_LAZY);
    if (!library)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "Parquet is read with DuckDB, which is not installed; install it with "
                       "`micromamba create -y -p %s -c conda-forge libduckdb` (or conda), or set "
                       "BT_DUCKDB to a libduckdb.so [%s]",
                       prefix.text, dlerror());
#define FUNCTION(name)                                                                             \
    {                                                                                              \
        "duckdb_" #name, (void **)&duckdb.name                                                     \
    }
    const struct {
        const char *name;
        void **address;
    } functions[] = {
        FUNCTION(create_config),
        FUNCTION(set_config),
        FUNCTION(open_ext),
        FUNCTION(connect),
        FUNCTION(query),
        FUNCTION(prepare),
        FUNCTION(prepare_error),
        FUNCTION(bind_varchar),
        FUNCTION(execute_prepared_streaming),
        FUNCTION(result_error),
        FUNCTION(column_count),
        FUNCTION(column_name),
        FUNCTION(column_logical_type),
        FUNCTION(get_type_id),
        FUNCTION(logical_type_get_alias),
        FUNCTION(destroy_logical_type),
        FUNCTION(free),
        FUNCTION(vector_get_validity),
        FUNCTION(fetch_chunk),
        FUNCTION(data_chunk_get_size),
        FUNCTION(data_chunk_get_vector),
        FUNCTION(vector_get_data),
        FUNCTION(destroy_data_chunk),
    };
    for (size_t i = 0; i < BT_COUNT(functions); i++)
        if (!(*functions[i].address = dlsym(library, functions[i].name)))
            return BT_FAIL(err, BT_BAD_INPUT, "this DuckDB lacks %s; install version 1.5",
                           functions[i].name);
    return BT_OK;
}

/* One thread keeps the rows in order without buffering them. Nothing is downloaded, spilled or
 * cached. */
static bt_status connect_in_memory(void **connection, bt_error *err)
{
    static const char *const settings[][2] = {{"threads", "1"},
                                              {"autoinstall_known_extensions", "false"},
                                              {"autoload_known_extensions", "false"},
                                              {"temp_directory", ""},
                                              {"enable_external_file_cache", "false"}};
    static void *config, *database;
    char *problem = NULL;
    bool failed = duckdb.create_config(&config);
    for (size_t i = 0; !failed && i < BT_COUNT(settings); i++)
        failed = duckdb.set_config(config, settings[i][0], settings[i][1]);
    if (failed || duckdb.open_ext(NULL, &database, config, &problem) ||
        duckdb.connect(database, connection))
        return BT_FAIL(err, BT_FAILED,
                       "cannot start DuckDB, which must be version 1.3 or later: %s",
                       problem ? problem : "it refuses a setting");
    /* The buffer's size leaves out the bytes of strings, so at its default it holds over 100 MB of
     * documents. */
    if (duckdb.query(*connection, "SET streaming_buffer_size = '1KB'", NULL))
        return BT_FAIL(err, BT_FAILED, "DuckDB refuses streaming_buffer_size; install version 1.5");
    return BT_OK;
}

static bt_status refuse(const char *cause, bt_error *err)
{
    cause = cause ? cause : "no cause given";
    bool is_passing = strstr(cause, "Out of Memory") || strstr(cause, "Input/output error") ||
                      strstr(cause, "Stale file");
    return BT_FAIL(err, is_passing ? BT_FAILED : BT_BAD_INPUT,
                   "DuckDB cannot read it (%.*s); fetch the file again", (int)strcspn(cause, "\n"),
                   cause);
}

static bt_status run(void *connection, const char *query, const char *path, result *rows,
                     bt_error *err)
{
    void *statement;
    if (duckdb.prepare(connection, query, &statement))
        return refuse(duckdb.prepare_error(statement), err);
    if (duckdb.bind_varchar(statement, 1, path) ||
        duckdb.execute_prepared_streaming(statement, rows))
        return refuse(duckdb.result_error(rows), err);
    return BT_OK;
}

#define FROM_FILE " FROM read_parquet(?, binary_as_string = true, hive_partitioning = false)"

/* A JSON column is a VARCHAR with an alias. */
static bool is_text(result *rows, uint64_t column)
{
    void *type = duckdb.column_logical_type(rows, column);
    char *alias = duckdb.logical_type_get_alias(type);
    bool is_plain = duckdb.get_type_id(type) == TYPE_VARCHAR && !alias;
    duckdb.free(alias);
    duckdb.destroy_logical_type(&type);
    return is_plain;
}

typedef struct {
    const char *name;
    uint64_t position;
    bool is_text;
} column;

typedef BT_ARRAY(column) column_list;

/* With NULL it takes all. */
static bool choose_columns(result *header, char **wanted, column_list *chosen)
{
    for (uint64_t i = 0; i < duckdb.column_count(header); i++) {
        const char *own = duckdb.column_name(header, i);
        bool is_wanted = !wanted;
        for (char **name = wanted; name && *name; name++)
            is_wanted |= strcmp(*name, own) == 0;
        if (is_wanted && !BT_PUSH(*chosen, (column){own, i + 1, is_text(header, i)}))
            return false;
    }
    return true;
}

/* Columns are chosen by position, so that no name enters the query. Text is quoted as it is
 * printed, since to_json copies it three times, which would double this program's time. */
static char *write_query(const column_list *columns)
{
    char *query = NULL;
    size_t size;
    FILE *text = open_memstream(&query, &size);
    if (!text)
        return NULL;
    BT_EACH(c, *columns)
        fprintf(text, "%s%s(#%llu)", c == columns->items ? "SELECT " : ", ",
                c->is_text ? "" : "to_json", (unsigned long long)c->position);
    fputs(FROM_FILE, text);
    return fclose(text) == 0 ? query : NULL;
}

static bt_status print_value(void *vector, uint64_t row, bool is_text, bt_error *err)
{
    const uint64_t *validity = duckdb.vector_get_validity(vector);
    if (validity && !(validity[row / 64] >> row % 64 & 1))
        return bt_output_write("null", 4, err);
    const string *value = (const string *)duckdb.vector_get_data(vector) + row;
    const char *text = value->length <= INLINE_STRING_BYTES
                           ? (const char *)value + offsetof(string, start)
                           : value->pointer;
    return (is_text ? bt_output_quote : bt_output_write)(text, value->length, err);
}

static bt_status print_row(void *chunk, uint64_t row, const column_list *columns, bt_error *err)
{
    for (size_t i = 0; i < columns->count; i++) {
        const column *c = &columns->items[i];
        BT_TRY(err, bt_output_write(i ? "," : "{", 1, err));
        BT_TRY(err, bt_output_quote(c->name, strlen(c->name), err));
        BT_TRY(err, bt_output_write(":", 1, err));
        BT_TRY(err, print_value(duckdb.data_chunk_get_vector(chunk, i), row, c->is_text, err));
    }
    return bt_output_write("}\n", 2, err);
}

static bt_status print_rows(result *rows, const column_list *columns, bt_error *err)
{
    for (void *chunk; (chunk = duckdb.fetch_chunk(*rows)); duckdb.destroy_data_chunk(&chunk))
        for (uint64_t row = 0; row < duckdb.data_chunk_get_size(chunk); row++)
            BT_TRY(err, print_row(chunk, row, columns, err));
    BT_TRY(err, bt_output_finish(err));
    return duckdb.result_error(rows) ? refuse(duckdb.result_error(rows), err) : BT_OK;
}

static bt_status convert(char **arguments, bt_error *err)
{
    if (!*arguments)
        return BT_FAIL(err, BT_BAD_INPUT, "usage: bt-parquet FILE [COLUMN...]");
    /* DuckDB would take some names for globs or URLs, so it gets the open file. */
    int descriptor = open(*arguments, O_RDONLY);
    if (descriptor < 0)
        return BT_FAIL_ERRNO(err, "cannot read it: %m");
    bt_path path = bt_path_format("/proc/self/fd/%d", descriptor);
    static void *connection;
    static column_list columns;
    result header = {0}, rows = {0};
    BT_TRY(err, load_duckdb(err));
    BT_TRY(err, connect_in_memory(&connection, err));
    BT_TRY(err, run(connection, "SELECT *" FROM_FILE " LIMIT 0", path.text, &header, err));
    if (!choose_columns(&header, arguments + 1, &columns) ||
        (!columns.count && !choose_columns(&header, NULL, &columns)))
        return BT_OUT_OF_MEMORY(err);
    char *query = write_query(&columns);
    bt_status status =
        query ? run(connection, query, path.text, &rows, err) : BT_OUT_OF_MEMORY(err);
    free(query);
    return status == BT_OK ? print_rows(&rows, &columns, err) : status;
}

int main(int argc, char **argv)
{
    (void)argc;
    /* Left to itself, glibc raises the threshold until DuckDB's pages fragment the heap. A
     * lower one would double the time, in page faults. */
    mallopt(M_MMAP_THRESHOLD, MAPPED_BYTES_MIN);
    mallopt(M_TRIM_THRESHOLD, SPARE_HEAP_BYTES);
    bt_error err = {0};
    bt_status status = convert(argv + 1, &err);
    if (status != BT_OK)
        fprintf(stderr, "%s\n", err.message);
    /* DuckDB's objects are left to the system. */
    _Exit(bt_exit_status(status));
}
