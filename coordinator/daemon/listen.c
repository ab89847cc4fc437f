#include "coordinator/daemon/listen.h"

#include <arpa/inet.h>
#include <inttypes.h>
#include <netdb.h>
#include <sys/stat.h>

#include "base/log.h"

/* A machine whose own name does not resolve can still run jobs by itself. */
static bt_path numeric_address(const char *host, const char *key)
{
    bt_path numeric = {"127.0.0.1"};
    struct addrinfo *found;
    if (getaddrinfo(host, NULL, &(struct addrinfo){.ai_family = AF_INET}, &found) != 0) {
        bt_log(BT_LOG_WARNING,
               "'%s' has no address, so other machines cannot reach the coordinator; "
               "set coordinator.%s",
               host, key);
        return numeric;
    }
    getnameinfo(found->ai_addr, found->ai_addrlen, numeric.text, sizeof numeric.text, NULL, 0,
                NI_NUMERICHOST);
    freeaddrinfo(found);
    return numeric;
}

static bool bind_port(int listener, struct sockaddr_in address, int64_t port)
{
    address.sin_port = htons((uint16_t)port);
    return bind(listener, (const struct sockaddr *)&address, sizeof address) == 0;
}

/* Listens at the `chosen` port, or with 0 at *port if that is free, and otherwise at any. */
static bt_status listen_on_tcp(const char *host, const char *host_key, int64_t chosen,
                               const char *port_key, int *listener, int64_t *port, bt_error *err)
{
    struct sockaddr_in address = {.sin_family = AF_INET};
    inet_pton(AF_INET, numeric_address(host, host_key).text, &address.sin_addr);
    *listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (*listener < 0 ||
        setsockopt(*listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
        ((chosen || !bind_port(*listener, address, *port)) &&
         !bind_port(*listener, address, chosen)) ||
        listen(*listener, SOMAXCONN) != 0 ||
        getsockname(*listener, (struct sockaddr *)&address, &(socklen_t){sizeof address}) != 0)
        return BT_FAIL(err, BT_FAILED,
                       "cannot listen at %s:%" PRId64 ": %m; see coordinator.%s and coordinator.%s",
                       host, chosen, host_key, port_key);
    *port = ntohs(address.sin_port);
    return BT_OK;
}

bt_status bt_listen_on_network(bt_server *server, bt_error *err)
{
    const bt_coordinator_settings *settings = &server->settings;
    Bt__Lease *lease = server->lease.record;
    BT_TRY(err, listen_on_tcp(settings->host.text, "host", settings->port, "port",
                              &server->network_socket, &lease->port, err));
    bt_job_set_text(&lease->network_address,
                    bt_path_format("tcp://%s:%" PRId64 "/%s", settings->host.text, lease->port,
                                   bt_key_public(lease->private_key).text)
                        .text);
    return BT_OK;
}

bt_status bt_listen_for_page(bt_server *server, bt_error *err)
{
    const bt_coordinator_settings *settings = &server->settings;
    return listen_on_tcp(settings->page_host.text, "page_host", settings->page_port, "page_port",
                         &server->page_socket, &server->lease.record->page_port, err);
}

bt_status bt_listen_on_machine(bt_server *server, bool anew, bt_error *err)
{
    const char *shared = server->settings.socket.text;
    if (anew || !bt_file_exists(server->home.socket.text)) {
        BT_TRY(err, bt_home_prepare(&server->home, err));
        BT_TRY(err, bt_wire_listen(&server->wire, server->home.address.text, NULL, NULL, err));
    }
    const char *relayed = server->home.relay_socket.text;
    server->network.is_relayed = true;
    if (anew || !bt_file_exists(relayed))
        BT_TRY(err, bt_wire_listen(&server->network, bt_path_format("ipc://%s", relayed).text,
                                   server->lease.record->private_key, NULL, err));
    if (!*shared || (!anew && bt_file_exists(shared)))
        return BT_OK;
    /* ZeroMQ removes whatever is at the path. */
    struct stat info;
    if (lstat(shared, &info) == 0 && !S_ISSOCK(info.st_mode))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s is in the way, and is not a socket; choose another coordinator.socket",
                       shared);
    BT_TRY(err,
           bt_wire_listen(&server->wire, bt_path_format("ipc://%s", shared).text, NULL, NULL, err));
    /* Anyone may knock: each request is checked against the allow list. */
    return chmod(shared, 0666) == 0 ? BT_OK
                                    : BT_FAIL(err, BT_FAILED, "cannot share %s: %m", shared);
}
