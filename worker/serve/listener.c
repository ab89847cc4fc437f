#include "worker/serve/listener.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/text.h"

enum { KEY_WORDS = 3, SHORTEST_KEY = 8, LONGEST_KEY = 256 };

static bt_status listen_at(const struct addrinfo *address, const char *host, int64_t port,
                           bt_door *door, bt_error *err)
{
    struct sockaddr_storage bound;
    socklen_t size = sizeof bound;
    char numeric[NI_MAXHOST], service[NI_MAXSERV], own_name[NI_MAXHOST] = "";
    door->socket = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (door->socket < 0 ||
        setsockopt(door->socket, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
        bind(door->socket, address->ai_addr, address->ai_addrlen) != 0 ||
        listen(door->socket, SOMAXCONN) != 0 ||
        getsockname(door->socket, (struct sockaddr *)&bound, &size) != 0 ||
        getnameinfo((struct sockaddr *)&bound, size, numeric, sizeof numeric, service,
                    sizeof service, NI_NUMERICHOST | NI_NUMERICSERV) != 0)
        return BT_FAIL(err, BT_FAILED,
                       "cannot listen at %s, port %lld: %m; give another --host or --port, or "
                       "--port 0 for any free one",
                       host, (long long)port);
    door->loopback = strncmp(numeric, "127.", 4) == 0 || strcmp(numeric, "::1") == 0;
    bool everywhere = strcmp(numeric, "0.0.0.0") == 0 || strcmp(numeric, "::") == 0;
    gethostname(own_name, sizeof own_name - 1);
    host = everywhere ? own_name : host;
    door->url =
        bt_path_format(strchr(host, ':') ? "http://[%s]:%s/v1" : "http://%s:%s/v1", host, service);
    return BT_OK;
}

bt_status bt_door_open(const char *host, int64_t port, bt_door *door, bt_error *err)
{
    *door = (bt_door){.socket = -1};
    if (port > UINT16_MAX)
        return BT_FAIL(err, BT_BAD_INPUT, "--port takes a number from 0 to %d", UINT16_MAX);
    struct addrinfo *found, wanted = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int problem = getaddrinfo(host, bt_path_format("%d", (int)port).text, &wanted, &found);
    if (problem)
        return BT_FAIL(err, BT_BAD_INPUT, "--host %s: %s; give a name or address of this machine",
                       host, gai_strerror(problem));
    bt_status status = listen_at(found, host, port, door, err);
    freeaddrinfo(found);
    return status;
}

/* Of servers that start together, the first to link its file gives all of them their key. */
static bt_status make_key(const char *path, bt_error *err)
{
    unsigned long long words[KEY_WORDS];
    bt_path own = bt_path_format("%s.XXXXXX", path);
    int file = mkostemp(own.text, O_CLOEXEC);
    bool made = file >= 0 && getrandom(words, sizeof words, 0) == sizeof words &&
                dprintf(file, "bt-%016llx%016llx%016llx\n", words[0], words[1], words[2]) > 0 &&
                fsync(file) == 0 && (link(own.text, path) == 0 || errno == EEXIST);
    bt_status status = made
                           ? BT_OK
                           : BT_FAIL(err, BT_FAILED,
                                     "cannot write a key to %s: %m; give another --key-file", path);
    if (file >= 0) {
        close(file);
        unlink(own.text);
    }
    return status;
}

static bt_status take_key(const char *path, const bt_text *text, bt_path *key, bt_error *err)
{
    size_t first = 0, end = text->count;
    while (first < end && isspace((unsigned char)text->items[first]))
        first++;
    while (first < end && isspace((unsigned char)text->items[end - 1]))
        end--;
    bool usable = end - first >= SHORTEST_KEY && end - first <= LONGEST_KEY;
    for (size_t i = first; i < end; i++)
        usable &= isgraph((unsigned char)text->items[i]) != 0;
    if (!usable)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s must hold one word of %d to %d ASCII characters: remove it to have a "
                       "new key made",
                       path, SHORTEST_KEY, LONGEST_KEY);
    *key = bt_path_format("%.*s", (int)(end - first), text->items + first);
    return BT_OK;
}

bt_status bt_door_key(const char *path, bt_path *key, bt_error *err)
{
    if (access(path, F_OK) != 0)
        BT_TRY(err, make_key(path, err));
    bt_text text = {0};
    bt_status status = bt_text_read_file(path, 1, &text, err);
    if (status == BT_OK)
        status = take_key(path, &text, key, err);
    free(text.items);
    return status;
}
