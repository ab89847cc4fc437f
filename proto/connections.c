#include "proto/connections.h"

#include <sys/resource.h>
#include <sys/socket.h>

#include "base/array.h"

/* Children inherit the limit, and some programs close every descriptor up to it. */
enum { DESCRIPTORS_MAX = 65536, CONNECTIONS_MIN = 4, EVICTED_MAX = 32 };

size_t bt_descriptors_available(size_t reserved)
{
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = BT_MAX(files.rlim_cur, BT_MIN(files.rlim_max, DESCRIPTORS_MAX));
    setrlimit(RLIMIT_NOFILE, &files);
    getrlimit(RLIMIT_NOFILE, &files);
    return files.rlim_cur > reserved ? BT_MIN(files.rlim_cur, DESCRIPTORS_MAX) - reserved : 0;
}

void bt_connections_init(bt_connections *table, size_t limit)
{
    limit = BT_MAX(limit, CONNECTIONS_MIN);
    *table = (bt_connections){.capacity = limit - BT_MIN(limit / 4, EVICTED_MAX), .limit = limit};
    for (bt_connection_state state = 0; state < BT_CONNECTION_STATES; state++)
        TAILQ_INIT(&table->lists[state]);
}

size_t bt_connections_count(const bt_connections *table)
{
    size_t count = 0;
    for (bt_connection_state state = 0; state < BT_CONNECTION_STATES; state++)
        count += table->counts[state];
    return count;
}

static void enlist(bt_connections *table, bt_connection *connection, bt_connection_state state)
{
    connection->state = state;
    table->counts[state]++;
    TAILQ_INSERT_TAIL(&table->lists[state], connection, link);
}

void bt_connections_remove(bt_connections *table, bt_connection *connection)
{
    table->counts[connection->state]--;
    TAILQ_REMOVE(&table->lists[connection->state], connection, link);
}

void bt_connections_mark(bt_connections *table, bt_connection *connection,
                         bt_connection_state state)
{
    if (connection->state == BT_CONNECTION_EVICTED)
        return;
    bt_connections_remove(table, connection);
    enlist(table, connection, state);
}

/* Every client starts as anonymous, so a quarter of the capacity is kept for those to authenticate
 * in. */
static bt_connection *choose_victim(const bt_connections *table)
{
    bt_connection *anonymous = TAILQ_FIRST(&table->lists[BT_CONNECTION_ANONYMOUS]);
    bt_connection *idle = TAILQ_FIRST(&table->lists[BT_CONNECTION_AUTHENTICATED]);
    return !idle || table->counts[BT_CONNECTION_ANONYMOUS] > table->capacity / 4 ? anonymous : idle;
}

void bt_connections_add(bt_connections *table, bt_connection *connection, int socket)
{
    size_t live = bt_connections_count(table) - table->counts[BT_CONNECTION_EVICTED];
    bt_connection *victim = live >= table->capacity ? choose_victim(table) : NULL;
    if (victim) {
        shutdown(victim->socket, SHUT_RDWR);
        bt_connections_mark(table, victim, BT_CONNECTION_EVICTED);
    }
    connection->socket = socket;
    enlist(table, connection, BT_CONNECTION_ANONYMOUS);
}
