/* jansson does not survive a failed allocation: its parser and its printer drop characters without
 * a word, or overrun a buffer. That would write a manifest that passes its checksum and is wrong.
 */
#ifndef BT_WORKER_JSON_MEMORY_H
#define BT_WORKER_JSON_MEMORY_H

/* From now on the process reports such a failure and exits, which is as safe as being killed. */
void bt_json_exit_without_memory(void);

#endif
