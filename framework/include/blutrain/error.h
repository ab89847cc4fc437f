/* How calls report failure. Nothing in the library exits or aborts. */
#ifndef BLUTRAIN_ERROR_H
#define BLUTRAIN_ERROR_H

typedef enum {
    BT_OK,
    BT_FAILED,    /* the system, a device or another rank failed */
    BT_BAD_INPUT, /* a spec, flag, data file or model is wrong: trying again cannot help */
    BT_NO_MEMORY, /* the work does not fit */
} bt_status;

enum { BT_ERROR_MESSAGE_MAX = 1024, BT_ERROR_FRAMES_MAX = 16 };

/* The caller owns it, so reporting never allocates. Start it as {0}. */
typedef struct {
    bt_status status;
    char message[BT_ERROR_MESSAGE_MAX]; /* the cause, and the remedy where there is one */
    int frame_count;
    struct {
        const char *file;
        int line;
    } frames[BT_ERROR_FRAMES_MAX]; /* innermost first */
} bt_error;

#endif
