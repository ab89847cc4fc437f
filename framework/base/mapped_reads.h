/* Reading a mapped file raises SIGBUS where it has been truncated, or its storage fails. */
#ifndef BT_BASE_MAPPED_READS_H
#define BT_BASE_MAPPED_READS_H

#include <stdbool.h>

/* Calls `read`, and returns false if SIGBUS cut it short. So `read` may hold no lock, and no
 * memory that only it could free. A SIGBUS anywhere else goes to the handler from before. */
bool bt_read_mapped(void (*read)(void *context), void *context);

#endif
