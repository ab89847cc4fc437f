#include "coordinator/daemon/endpoints.h"

#include <inttypes.h>
#include <sys/stat.h>

#include "base/log.h"
#include "coordinator/job/job.h"
#include "proto/connections.h"

enum { RESERVED_DESCRIPTORS = 56, PAGE_CONNECTIONS_MAX = 512 };

/* Listens at the `chosen` port, or with 0 at *port if that is free, and otherwise at any. */
static bt_status bind_port(const char *host, int64_t chosen, int64_t *port, bt_listener *listener,
                           bt_error *err)
{
    if (chosen || bt_listen_tcp(host, AF_INET, *port, listener, err) != BT_OK)
        BT_TRY(err, bt_listen_tcp(host, AF_INET, chosen, listener, err));
    *port = listener->port;
    return BT_OK;
}

/* A machine whose own name does not resolve can still run local jobs. `prefix` starts the names of
 * the two settings. */
static bt_status bind_configured(const char *prefix, const char *host, int64_t chosen,
                                 int64_t *port, bt_listener *listener, bt_error *err)
{
    bt_status status = bind_port(host, chosen, port, listener, err);
    if (status == BT_BAD_INPUT) {
        bt_log(BT_LOG_WARNING,
               "%s, so other machines cannot reach the coordinator; set coordinator.%shost",
               err->message, prefix);
        status = bind_port("127.0.0.1", chosen, port, listener, err);
    }
    if (status != BT_OK)
        return BT_FAIL(err, BT_FAILED, "%s; see coordinator.%shost and coordinator.%sport",
                       err->message, prefix, prefix);
    return BT_OK;
}

bt_status bt_endpoints_bind(bt_endpoints *endpoints, const bt_coordinator_settings *settings,
                            Bt__Lease *lease, bt_error *err)
{
    BT_TRY(err, bind_configured("", settings->host.text, settings->port, &lease->port,
                                &endpoints->tcp.listener, err));
    bt_job_set_text(&lease->network_address,
                    bt_path_format("tcp://%s:%" PRId64 "/%s", settings->host.text, lease->port,
                                   bt_key_public(lease->private_key).text)
                        .text);
    return bind_configured("page_", settings->page_host.text, settings->page_port,
                           &lease->page_port, &endpoints->page, err);
}

static void close_endpoint(bt_endpoint *endpoint)
{
    bt_relay_stop(endpoint->relay);
    endpoint->relay = NULL;
    bt_listener_close(&endpoint->listener);
}

static bt_status serve_backend(bt_wire *wire, const char *path, const char *private_key,
                               bt_error *err)
{
    if (wire->socket && bt_file_exists(path))
        return BT_OK;
    return bt_wire_listen(wire, bt_path_format("ipc://%s", path).text, private_key, NULL, err);
}

/* `setting` is the one that moves the socket. */
static bt_status serve_unix(bt_endpoint *endpoint, const char *path, mode_t mode,
                            const char *setting, bt_relay_options options, bt_error *err)
{
    if (endpoint->relay && bt_file_exists(path))
        return BT_OK;
    close_endpoint(endpoint);
    if (bt_listen_unix(path, &endpoint->listener, err) != BT_OK)
        return BT_FAIL(err, err->status, "%s; choose another %s", err->message, setting);
    if (chmod(path, mode) != 0)
        return BT_FAIL(err, BT_FAILED, "cannot set the mode of %s: %m", path);
    return bt_relay_start(endpoint->listener.socket, options, &endpoint->relay, err);
}

bt_status bt_endpoints_serve(bt_endpoints *endpoints, const bt_coordinator_settings *settings,
                             bt_home *home, const Bt__Lease *lease, bt_error *err)
{
    if (!bt_file_exists(home->socket.text))
        BT_TRY(err, bt_home_prepare(home, err));
    endpoints->local.sender = BT_SENDER_NAMED_BY_RELAY;
    endpoints->network.sender = BT_SENDER_UNKNOWN;
    BT_TRY(err, serve_backend(&endpoints->local, home->local_backend.text, NULL, err));
    BT_TRY(err,
           serve_backend(&endpoints->network, home->network_backend.text, lease->private_key, err));

    /* TCP may take half of the descriptors, and the Unix sockets a quarter. The page has the rest,
     * with an open file for each of its connections. */
    if (!endpoints->tcp.relay) {
        size_t descriptors = bt_descriptors_available(RESERVED_DESCRIPTORS);
        endpoints->page_connections = BT_MIN(descriptors / 4 / 2, PAGE_CONNECTIONS_MAX);
        endpoints->unix_connections =
            descriptors / 4 / BT_RELAY_DESCRIPTORS / (*settings->socket.text ? 2 : 1);
        const bt_relay_options tcp = {home->network_backend.text,
                                      .connections = descriptors / 2 / BT_RELAY_DESCRIPTORS};
        BT_TRY(err,
               bt_relay_start(endpoints->tcp.listener.socket, tcp, &endpoints->tcp.relay, err));
    }
    const bt_relay_options local = {home->local_backend.text, endpoints->unix_connections,
                                    .is_local = true};
    BT_TRY(err, serve_unix(&endpoints->own, home->socket.text, 0600, "BT_SOCKETS", local, err));
    if (!*settings->socket.text)
        return BT_OK;
    /* Any account may connect: each request is checked against the allow list. */
    return serve_unix(&endpoints->shared, settings->socket.text, 0666, "coordinator.socket", local,
                      err);
}

void bt_endpoints_close(bt_endpoints *endpoints)
{
    bt_wire_close(&endpoints->local);
    bt_wire_close(&endpoints->network);
    close_endpoint(&endpoints->own);
    close_endpoint(&endpoints->shared);
    close_endpoint(&endpoints->tcp);
    bt_listener_close(&endpoints->page);
}
