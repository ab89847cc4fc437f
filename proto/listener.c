#include "proto/listener.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/files.h"

static bool listen_at(const struct sockaddr *address, socklen_t size, bt_listener *out)
{
    out->socket = socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    return out->socket >= 0 &&
           setsockopt(out->socket, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
           bind(out->socket, address, size) == 0 && listen(out->socket, SOMAXCONN) == 0;
}

static bool read_bound_address(bt_listener *listener)
{
    struct sockaddr_storage bound;
    socklen_t size = sizeof bound;
    char port[NI_MAXSERV] = "";
    bool is_known =
        getsockname(listener->socket, (struct sockaddr *)&bound, &size) == 0 &&
        getnameinfo((struct sockaddr *)&bound, size, listener->address, sizeof listener->address,
                    port, sizeof port, NI_NUMERICHOST | NI_NUMERICSERV) == 0;
    listener->port = strtoll(port, NULL, 10);
    return is_known;
}

bt_status bt_listen_tcp(const char *host, int family, int64_t port, bt_listener *out, bt_error *err)
{
    *out = (bt_listener){.socket = -1};
    struct addrinfo *found,
        wanted = {.ai_flags = AI_NUMERICSERV, .ai_family = family, .ai_socktype = SOCK_STREAM};
    int problem = getaddrinfo(host, bt_path_format("%" PRId64, port).text, &wanted, &found);
    if (problem)
        return BT_FAIL(err, BT_BAD_INPUT, "'%s' has no address (%s)", host, gai_strerror(problem));
    bt_status status =
        listen_at(found->ai_addr, found->ai_addrlen, out) && read_bound_address(out)
            ? BT_OK
            : BT_FAIL(err, BT_FAILED, "cannot listen at %s, port %" PRId64 ": %m", host, port);
    freeaddrinfo(found);
    if (status != BT_OK)
        bt_listener_close(out);
    return status;
}

bt_status bt_listen_unix(const char *path, bt_listener *out, bt_error *err)
{
    *out = (bt_listener){.socket = -1};
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strlen(path) >= sizeof address.sun_path)
        return BT_FAIL(err, BT_FAILED,
                       "cannot listen at %s: a socket's path may have up to %zu bytes", path,
                       sizeof address.sun_path - 1);
    memcpy(address.sun_path, path, strlen(path));
    struct stat info;
    if (lstat(path, &info) == 0 && !S_ISSOCK(info.st_mode))
        return BT_FAIL(err, BT_BAD_INPUT, "%s is in the way, and is not a socket", path);
    unlink(path);
    if (listen_at((struct sockaddr *)&address, sizeof address, out))
        return BT_OK;
    bt_status status = BT_FAIL(err, BT_FAILED, "cannot listen at %s: %m", path);
    bt_listener_close(out);
    return status;
}

void bt_listener_close(bt_listener *listener)
{
    if (listener->socket >= 0)
        close(listener->socket);
    listener->socket = -1;
}
