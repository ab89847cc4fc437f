/* A thread that may or may not have been started. Zeroed, it has not. */
#ifndef BT_BASE_THREAD_H
#define BT_BASE_THREAD_H

#include <pthread.h>
#include <stdbool.h>

typedef struct {
    pthread_t id;
    bool joinable;
} bt_thread;

static inline bool bt_thread_start(bt_thread *thread, void *(*work)(void *), void *argument)
{
    return thread->joinable = pthread_create(&thread->id, NULL, work, argument) == 0;
}

static inline void bt_thread_join(bt_thread *thread)
{
    if (thread->joinable)
        pthread_join(thread->id, NULL);
    thread->joinable = false;
}

#endif
