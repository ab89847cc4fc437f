#include "coordinator/listen.h"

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

static bt_status bind_port(bt_server *server, const char *numeric, int64_t port, bt_error *err)
{
    Bt__Lease *lease = server->lease.record;
    bt_path address = port ? bt_path_format("tcp://%s:%" PRId64, numeric, port)
                           : bt_path_format("tcp://%s:*", numeric);
    return bt_wire_listen(&server->wire, address.text, lease->private_key, &lease->port, err);
}

bt_status bt_listen_on_network(bt_server *server, bt_error *err)
{
    const bt_coordinator_settings *settings = &server->settings;
    Bt__Lease *lease = server->lease.record;
    bt_path numeric = numeric_address(settings->host.text, "host");
    if ((settings->port || bind_port(server, numeric.text, lease->port, err) != BT_OK) &&
        bind_port(server, numeric.text, settings->port, err) != BT_OK)
        return BT_FAIL(err, BT_FAILED, "%s; see coordinator.host and coordinator.port",
                       err->message);
    bt_job_set_text(&lease->network_address,
                    bt_path_format("tcp://%s:%" PRId64 "/%s", settings->host.text, lease->port,
                                   bt_key_public(lease->private_key).text)
                        .text);
    return BT_OK;
}

static bool bind_page(int descriptor, struct sockaddr_in address, int64_t port)
{
    address.sin_port = htons((uint16_t)port);
    return bind(descriptor, (const struct sockaddr *)&address, sizeof address) == 0;
}

bt_status bt_listen_for_page(bt_server *server, bt_error *err)
{
    const bt_coordinator_settings *settings = &server->settings;
    Bt__Lease *lease = server->lease.record;
    struct sockaddr_in address = {.sin_family = AF_INET};
    inet_pton(AF_INET, numeric_address(settings->page_host.text, "page_host").text,
              &address.sin_addr);
    int listener = server->page_socket =
        socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (listener < 0 ||
        setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
        ((settings->page_port || !bind_page(listener, address, lease->page_port)) &&
         !bind_page(listener, address, settings->page_port)) ||
        listen(listener, SOMAXCONN) != 0 ||
        getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof address}) != 0)
        return BT_FAIL(err, BT_FAILED,
                       "cannot serve the dashboard at %s:%" PRId64
                       ": %m; see coordinator.page_host and coordinator.page_port",
                       settings->page_host.text, settings->page_port);
    lease->page_port = ntohs(address.sin_port);
    return BT_OK;
}

bt_status bt_listen_on_machine(bt_server *server, bool anew, bt_error *err)
{
    const char *shared = server->settings.socket.text;
    if (anew || !bt_file_exists(server->home.socket.text)) {
        BT_TRY(err, bt_home_prepare(&server->home, err));
        BT_TRY(err, bt_wire_listen(&server->wire, server->home.address.text, NULL, NULL, err));
    }
    if (!*shared || (!anew && bt_file_exists(shared)))
        return BT_OK;
    BT_TRY(err,
           bt_wire_listen(&server->wire, bt_path_format("ipc://%s", shared).text, NULL, NULL, err));
    /* Anyone may knock: each request is checked against the allow list. */
    return chmod(shared, 0666) == 0 ? BT_OK
                                    : BT_FAIL(err, BT_FAILED, "cannot share %s: %m", shared);
}
