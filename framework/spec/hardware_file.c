#include "spec/hardware_file.h"

#include <libgen.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "spec/defaults.h"
#include "spec/document.h"
#include "spec/spelling.h"
#include "spec/types.h"

enum { RANKS_MAX = 65536 };

typedef struct {
    const char *what; /* for messages */
    double least, most;
    bool is_whole;
} number_range;

static const number_range bytes_range = {"a size in bytes", 1, 1e12, true};
static const number_range time_range = {"a time in microseconds", 1e-3, 1e10, false};
static const number_range count_range = {"a whole number", 1, RANKS_MAX, true};

#define NUMBER(name, ...)                                                                          \
    {                                                                                              \
#name, offsetof(bt_hardware_entry, name),                                                  \
        {                                                                                          \
            .what = __VA_ARGS__                                                                    \
        }                                                                                          \
    }

static const struct {
    const char *name;
    size_t offset;
    number_range range;
} numbers[] = {
    NUMBER(memory, "GiB", 2, 1e5),
    NUMBER(gpus_per_node, "a whole number", 1, 64, true),
    NUMBER(tflops, "TFLOP/s", 1e-6, 1e7),
    NUMBER(bandwidth, "GB/s", 1e-3, 1e7),
    NUMBER(link_bandwidth, "GB/s", 1e-3, 1e7),
    NUMBER(network_bandwidth, "GB/s", 1e-3, 1e7),
    NUMBER(measured_tflops, "TFLOP/s", 1e-6, 1e7),
    NUMBER(measured_bandwidth, "GB/s", 1e-3, 1e7),
};

enum { DEVICE = BT_COUNT(numbers), COLLECTIVES, ENTRY_KEYS };
enum { RANKS = BT_TIMED_COUNT, NODES, BYTES, TABLE_KEYS };

static const char *const table_keys[TABLE_KEYS] = {
    "all_reduce", "reduce_scatter", "all_gather", "all_to_all", "send", "ranks", "nodes", "bytes"};

typedef struct {
    const char *path;
    yaml_document_t *document;
    bt_error *err;
} reader;

static bt_status BT_PRINTF(3)
    refuse(const reader *r, const yaml_node_t *node, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    bt_error_set_list(r->err, BT_BAD_INPUT, format, arguments);
    va_end(arguments);
    bt_error_prefix(r->err, "%s:%zu", r->path, node->start_mark.line + 1);
    return BT_BAD_INPUT;
}

static const yaml_node_t *node_at(const reader *r, int index)
{
    return yaml_document_get_node(r->document, index);
}

static bt_status refuse_key(const reader *r, const yaml_node_t *node, const char *const *keys,
                            size_t count)
{
    const char *typed = bt_document_text(node) ? bt_document_text(node) : "", *nearest = *keys;
    bt_path all = {""};
    for (size_t i = 0; i < count; i++) {
        if (bt_edit_distance(typed, keys[i]) < bt_edit_distance(typed, nearest))
            nearest = keys[i];
        all = bt_path_format("%s%s%s", all.text, i ? ", " : "", keys[i]);
    }
    return refuse(r, node, "there is no key '%.60s' here; the nearest is %s, of %s", typed, nearest,
                  all.text);
}

/* Gives each of the keys' values, or NULL where it is absent or null. */
static bt_status read_mapping(const reader *r, const yaml_node_t *node, const char *const *keys,
                              size_t count, const yaml_node_t **values)
{
    if (node->type != YAML_MAPPING_NODE)
        return refuse(r, node, "expected indented keys with their values, such as %s",
                      keys == table_keys ? "'ranks: 8'" : "'memory: 80' below 'h100:'");
    unsigned seen = 0;
    for (const yaml_node_pair_t *pair = node->data.mapping.pairs.start;
         pair < node->data.mapping.pairs.top; pair++) {
        const yaml_node_t *key = node_at(r, pair->key), *value = node_at(r, pair->value);
        const char *name = bt_document_text(key);
        size_t i = 0;
        while (i < count && (!name || strcmp(name, keys[i]) != 0))
            i++;
        if (i == count)
            return refuse_key(r, key, keys, count);
        if (seen & 1U << i)
            return refuse(r, key, "%s is given twice; keep one", name);
        seen |= 1U << i;
        values[i] = bt_document_is_null(value) ? NULL : value;
    }
    return BT_OK;
}

static bt_status read_number(const reader *r, const yaml_node_t *node, const char *key,
                             const number_range *range, double *out)
{
    const char *text = bt_document_text(node);
    if (text && bt_spec_parse_number(text, out) && *out >= range->least && *out <= range->most &&
        (!range->is_whole || *out == floor(*out)))
        return BT_OK;
    return refuse(r, node, "%s: expected %s from %g to %g, as a number without a unit, not '%.40s'",
                  key, range->what, range->least, range->most, text ? text : "a list or mapping");
}

static bt_status read_list(const reader *r, const yaml_node_t *node, const char *key,
                           const number_range *range, double *out, int *count)
{
    const bool is_list = node->type == YAML_SEQUENCE_NODE;
    const yaml_node_item_t *items = is_list ? node->data.sequence.items.start : NULL;
    if (!is_list || node->data.sequence.items.top == items ||
        node->data.sequence.items.top - items > BT_TIMED_SIZES_MAX)
        return refuse(r, node, "%s: expected a list of 1 to %d numbers, such as [1024, 1048576]",
                      key, BT_TIMED_SIZES_MAX);
    *count = (int)(node->data.sequence.items.top - items);
    for (int i = 0; i < *count; i++)
        BT_TRY(r->err, read_number(r, node_at(r, items[i]), key, range, &out[i]));
    return BT_OK;
}

static bt_status read_times(const reader *r, const yaml_node_t *node,
                            const yaml_node_t *const *values, bt_collective_table *table)
{
    bool has_times = false;
    for (bt_timed_collective kind = 0; kind < BT_TIMED_COUNT; kind++) {
        int count = 0;
        if (!values[kind])
            continue;
        BT_TRY(r->err, read_list(r, values[kind], table_keys[kind], &time_range,
                                 table->microseconds[kind], &count));
        if (count != table->sizes)
            return refuse(r, values[kind], "%s has %d times for %d sizes; give one for each size",
                          table_keys[kind], count, table->sizes);
        has_times = true;
    }
    return has_times ? BT_OK
                     : refuse(r, node, "this table has no times; give all_reduce, or remove it");
}

static bt_status read_table(const reader *r, const yaml_node_t *node, bt_collective_table *table)
{
    const yaml_node_t *values[TABLE_KEYS] = {0};
    double ranks = 0, nodes = 0;
    BT_TRY(r->err, read_mapping(r, node, table_keys, TABLE_KEYS, values));
    if (!values[RANKS] || !values[NODES] || !values[BYTES])
        return refuse(r, node, "a table of collectives needs ranks, nodes and bytes");
    BT_TRY(r->err, read_number(r, values[RANKS], "ranks", &count_range, &ranks));
    BT_TRY(r->err, read_number(r, values[NODES], "nodes", &count_range, &nodes));
    table->ranks = (int)ranks;
    table->nodes = (int)nodes;
    if (ranks < 2 || fmod(ranks, nodes) != 0)
        return refuse(r, values[RANKS],
                      "ranks counts the whole group, so it must be at least 2 and a multiple of "
                      "nodes");
    BT_TRY(r->err, read_list(r, values[BYTES], "bytes", &bytes_range, table->bytes, &table->sizes));
    for (int i = 1; i < table->sizes; i++)
        if (table->bytes[i] <= table->bytes[i - 1])
            return refuse(r, values[BYTES],
                          "bytes must rise from each size to the next, and have no commas within a "
                          "number");
    return read_times(r, node, values, table);
}

static bt_status read_tables(const reader *r, const yaml_node_t *node, bt_hardware_entry *entry)
{
    if (node->type != YAML_SEQUENCE_NODE ||
        node->data.sequence.items.top - node->data.sequence.items.start > BT_HARDWARE_TABLES_MAX)
        return refuse(r, node, "collectives: expected a list of up to %d tables, each after a '- '",
                      BT_HARDWARE_TABLES_MAX);
    for (const yaml_node_item_t *item = node->data.sequence.items.start;
         item < node->data.sequence.items.top; item++) {
        bt_collective_table *table = &entry->tables[entry->table_count++];
        BT_TRY(r->err, read_table(r, node_at(r, *item), table));
        for (const bt_collective_table *earlier = entry->tables; earlier < table; earlier++)
            if (earlier->ranks == table->ranks && earlier->nodes == table->nodes)
                return refuse(r, node_at(r, *item),
                              "an earlier table has the same ranks and nodes; keep one");
    }
    return BT_OK;
}

static bt_status read_name(const reader *r, const yaml_node_t *node, char *out)
{
    const char *text = bt_document_text(node);
    if (!text || !*bt_gpu_plain_name(text).text || strlen(text) >= BT_HARDWARE_NAME_BYTES)
        return refuse(r, node, "expected a GPU's name of up to %d bytes, such as h100",
                      BT_HARDWARE_NAME_BYTES - 1);
    memcpy(out, text, strlen(text) + 1);
    return BT_OK;
}

static bool is_same_gpu(const char *a, const char *b)
{
    return strcmp(bt_gpu_plain_name(a).text, bt_gpu_plain_name(b).text) == 0 ||
           (bt_gpu_named(a) && bt_gpu_named(a) == bt_gpu_named(b));
}

static bt_status check_entry(const reader *r, const yaml_node_t *key, const bt_hardware_entry *e)
{
    const bool is_cpu = is_same_gpu(e->name, BT_HARDWARE_CPU);
    if (is_cpu && (e->memory > 0 || e->gpus_per_node > 0 || *e->device))
        return refuse(r, key, "cpu takes no memory, gpus_per_node or device; remove them");
    if (!is_cpu && e->memory == 0 && !bt_gpu_named(e->name) && !bt_gpu_named(e->device))
        return refuse(r, key, "'%s' needs its memory in GiB, as the planner knows only %s", e->name,
                      bt_gpu_names().text);
    return BT_OK;
}

static bt_status read_entry(const reader *r, const yaml_node_pair_t *pair, bt_hardware_entry *entry)
{
    const char *keys[ENTRY_KEYS] = {[DEVICE] = "device", [COLLECTIVES] = "collectives"};
    const yaml_node_t *values[ENTRY_KEYS] = {0};
    for (size_t i = 0; i < BT_COUNT(numbers); i++)
        keys[i] = numbers[i].name;
    BT_TRY(r->err, read_name(r, node_at(r, pair->key), entry->name));
    BT_TRY(r->err, read_mapping(r, node_at(r, pair->value), keys, ENTRY_KEYS, values));
    for (size_t i = 0; i < BT_COUNT(numbers); i++)
        if (values[i])
            BT_TRY(r->err, read_number(r, values[i], keys[i], &numbers[i].range,
                                       (double *)((char *)entry + numbers[i].offset)));
    if (values[DEVICE])
        BT_TRY(r->err, read_name(r, values[DEVICE], entry->device));
    if (values[COLLECTIVES])
        BT_TRY(r->err, read_tables(r, values[COLLECTIVES], entry));
    return check_entry(r, node_at(r, pair->key), entry);
}

static bt_status read_entries(const reader *r, bt_hardware_entries *entries)
{
    const yaml_node_t *root = yaml_document_get_root_node(r->document);
    if (!root || bt_document_is_null(root))
        return BT_OK;
    if (root->type != YAML_MAPPING_NODE ||
        root->data.mapping.pairs.top - root->data.mapping.pairs.start > BT_HARDWARE_ENTRIES_MAX)
        return refuse(r, root, "expected up to %d GPUs' names such as 'h100:', each with its keys",
                      BT_HARDWARE_ENTRIES_MAX);
    const size_t first = entries->count;
    for (const yaml_node_pair_t *pair = root->data.mapping.pairs.start;
         pair < root->data.mapping.pairs.top; pair++) {
        if (!BT_PUSH(*entries, (bt_hardware_entry){0}))
            return BT_OUT_OF_MEMORY(r->err);
        bt_hardware_entry *entry = &entries->items[entries->count - 1];
        BT_TRY(r->err, read_entry(r, pair, entry));
        for (const bt_hardware_entry *earlier = entries->items + first; earlier < entry; earlier++)
            if (strcmp(bt_gpu_plain_name(earlier->name).text,
                       bt_gpu_plain_name(entry->name).text) == 0)
                return refuse(r, node_at(r, pair->key), "'%s' is described twice; keep one",
                              entry->name);
    }
    return BT_OK;
}

bt_status bt_hardware_file_read(const char *path, bt_hardware_entries *entries, bt_error *err)
{
    yaml_document_t document;
    BT_TRY(err, bt_document_read(path, &document, err));
    const bt_status status = read_entries(&(reader){path, &document, err}, entries);
    yaml_document_delete(&document);
    return status;
}

bt_status bt_hardware_files_read(bt_hardware_entries *entries, bt_error *err)
{
    static const bt_defaults_file order[] = {BT_CONFIG_USER, BT_CONFIG_SITE};
    for (size_t i = 0; i < BT_COUNT(order); i++) {
        bt_path config = bt_defaults_path(order[i]);
        const bt_path path = bt_path_format("%s/" BT_HARDWARE_FILE, dirname(config.text));
        if (bt_file_exists(path.text))
            BT_TRY(err, bt_hardware_file_read(path.text, entries, err));
    }
    return BT_OK;
}

/* A site may give two kinds of node with the same GPU a name each, so an entry's own name counts
 * before those that only mean the same GPU. */
const bt_hardware_entry *bt_hardware_find(const bt_hardware_entries *entries, const char *type)
{
    BT_EACH(entry, *entries)
        if (type ? strcmp(bt_gpu_plain_name(entry->name).text, bt_gpu_plain_name(type).text) == 0
                 : !is_same_gpu(entry->name, BT_HARDWARE_CPU))
            return entry;
    BT_EACH(entry, *entries)
        if (type && (is_same_gpu(entry->name, type) ||
                     (*entry->device && is_same_gpu(entry->device, type))))
            return entry;
    return NULL;
}

/* To four digits, and without an exponent, which YAML 1.1 would take for text. */
static void write_number(double number, FILE *out)
{
    const int decimals = number == floor(number) ? 0 : 3 - (int)floor(log10(number));
    fprintf(out, "%.*f", BT_MAX(decimals, 0), number);
}

static void write_list(const char *key, const double *list, int count, FILE *out)
{
    fprintf(out, "      %s: [", key);
    for (int i = 0; i < count; i++) {
        fputs(i ? ", " : "", out);
        write_number(list[i], out);
    }
    fputs("]\n", out);
}

static void write_text(const char *text, FILE *out)
{
    bt_spec_write_text(NULL, &text, out);
}

void bt_hardware_entry_write(const bt_hardware_entry *entry, FILE *out)
{
    write_text(entry->name, out);
    fputs(":\n", out);
    if (*entry->device) {
        fputs("  device: ", out);
        write_text(entry->device, out);
        fputc('\n', out);
    }
    for (size_t i = 0; i < BT_COUNT(numbers); i++) {
        const double number = *(const double *)((const char *)entry + numbers[i].offset);
        if (number == 0)
            continue;
        fprintf(out, "  %s: ", numbers[i].name);
        write_number(number, out);
        fprintf(out, "%s%s\n", numbers[i].range.is_whole ? "" : "  # ",
                numbers[i].range.is_whole ? "" : numbers[i].range.what);
    }
    fputs(entry->table_count ? "  collectives:  # microseconds, by the buffer's size\n" : "", out);
    for (const bt_collective_table *t = entry->tables; t < entry->tables + entry->table_count;
         t++) {
        fprintf(out, "    - ranks: %d\n      nodes: %d\n", t->ranks, t->nodes);
        write_list("bytes", t->bytes, t->sizes, out);
        for (bt_timed_collective kind = 0; kind < BT_TIMED_COUNT; kind++)
            if (t->microseconds[kind][0] > 0)
                write_list(table_keys[kind], t->microseconds[kind], t->sizes, out);
    }
}
