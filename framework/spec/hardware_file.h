/* hardware.yaml: a site's description of its GPUs and links, beside each config.yaml.
 * docs/scaling.md gives the format. */
#ifndef BT_SPEC_HARDWARE_FILE_H
#define BT_SPEC_HARDWARE_FILE_H

#include <stdio.h>

#include "base/array.h"
#include "base/error.h"
#include "spec/gpus.h"

#define BT_HARDWARE_FILE "hardware.yaml"
#define BT_HARDWARE_CPU "cpu" /* the entry for CPU ranks */

enum { BT_HARDWARE_NAME_BYTES = 256, BT_HARDWARE_TABLES_MAX = 16, BT_HARDWARE_ENTRIES_MAX = 256 };

/* The numbers are in the file's units, and 0 where it gives none. */
typedef struct {
    char name[BT_HARDWARE_NAME_BYTES];
    char device[BT_HARDWARE_NAME_BYTES]; /* the driver's name for it, or empty */
    double memory, gpus_per_node;
    double tflops, bandwidth, link_bandwidth, network_bandwidth;
    double measured_tflops, measured_bandwidth;
    bt_collective_table tables[BT_HARDWARE_TABLES_MAX];
    int table_count;
} bt_hardware_entry;

/* Start it as {0}, and free `items`. */
typedef BT_ARRAY(bt_hardware_entry) bt_hardware_entries;

/* Adds a file's entries. */
bt_status bt_hardware_file_read(const char *path, bt_hardware_entries *entries, bt_error *err);

/* Adds the user's entries and then the site's, where those files exist. */
bt_status bt_hardware_files_read(bt_hardware_entries *entries, bt_error *err);

/* The first entry for a GPU type or a driver's name, compared as by bt_gpu_named(). With NULL, the
 * first of any GPU. NULL if there is none. */
const bt_hardware_entry *bt_hardware_find(const bt_hardware_entries *entries, const char *type);

void bt_hardware_entry_write(const bt_hardware_entry *entry, FILE *out);

#endif
