/* The `coordinator` section of the site's config.yaml and the user's. */
#ifndef BT_COORDINATOR_DAEMON_SETTINGS_H
#define BT_COORDINATOR_DAEMON_SETTINGS_H

#include <stdint.h>

#include "coordinator/job/process.h"

typedef struct {
    bt_path machine;   /* this machine's host name, which cannot be set */
    bt_path host;      /* the name by which other machines reach this one */
    int64_t port;      /* or 0 for the last one used, else any */
    bt_path page_host; /* where HTTP is served */
    int64_t page_port; /* as `port` */
    bt_path socket;    /* a Unix socket for other accounts, or empty */
    bt_strings allow;  /* the names of the other accounts that may use it */
} bt_coordinator_settings;

/* The caller clears `allow`, even after a failure. */
bt_status bt_coordinator_settings_read(bt_coordinator_settings *settings, bt_error *err);

#endif
