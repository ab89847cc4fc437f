/* bt serve: its flags, its start, and the loop that alternates steps with HTTP. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/output.h"
#include "base/private.h"
#include "base/units.h"
#include "proto/listener.h"
#include "worker/commands.h"
#include "worker/serve/api_key.h"
#include "worker/serve/http_request.h"
#include "worker/serve/routes.h"
#include "worker/tools/engine_flags.h"

enum { IDLE_MILLISECONDS = 200, MOST_ROUNDS = 16, MOST_REQUESTS = 100000 };
static const double watch_seconds = 0.05;

typedef struct {
    const char *model, *host, *key_file;
    int64_t port;
    bool no_key, json;
    bt_path usual_key_file;
    bt_engine_flags flags;
    bt_listener listener;
    bt_path url;
    bt_model_server server;
} command;

static volatile sig_atomic_t asked_to_stop;

static void ask_to_stop(int number)
{
    (void)number;
    asked_to_stop = 1;
}

static bt_status parse(command *c, char **arguments, bool *helped, bt_error *err)
{
    bt_model_server *server = &c->server;
    const bt_flag flags[] = {
        {"MODEL", NULL, "a run folder, a checkpoint or a Hugging Face model", .text = &c->model},
        {"--host", "NAME", "the address to listen at; 0.0.0.0 for all (127.0.0.1)",
         .text = &c->host},
        {"--port", "N", "0 takes any free one (8000)", .count = &c->port},
        {"--key-file", "FILE", "the key that clients give, made if missing (BT_HOME/serve.key)",
         .text = &c->key_file},
        {"--no-key", NULL, "lets everyone on this machine in", .present = &c->no_key},
        {"--name", "NAME", "what clients call the model (MODEL)", .text = &server->name},
        {"--max-requests", "N", "the most sequences that run or wait; more get 429 (512)",
         .count = &server->max_requests},
        BT_ENGINE_FLAGS(&c->flags, "auto"),
        {"--json", NULL, "prints the address, once ready, as JSON", .present = &c->json},
        {0},
    };
    const bt_usage_text usage = {"bt serve", "Serves a model through an OpenAI-compatible API.",
                                 "bt serve runs/shakespeare --port 8000", flags};
    BT_TRY(err, bt_flags_parse(&usage, arguments, helped, err));
    if (*helped)
        return BT_OK;
    server->name = server->name ? server->name : c->model;
    if (bt_utf8_valid_length(server->name, strlen(server->name)) < strlen(server->name))
        return BT_FAIL(err, BT_BAD_INPUT, "the model's name is not UTF-8: give a --name");
    if (server->max_requests < 1 || server->max_requests > MOST_REQUESTS)
        return BT_FAIL(err, BT_BAD_INPUT, "--max-requests takes a number from 1 to %d",
                       MOST_REQUESTS);
    if (c->no_key && c->key_file)
        return BT_FAIL(err, BT_BAD_INPUT, "give --key-file or --no-key, not both");
    return bt_engine_flags_settle(&c->flags, err);
}

static bt_status open_listener(command *c, bt_error *err)
{
    if (c->port > UINT16_MAX)
        return BT_FAIL(err, BT_BAD_INPUT, "--port takes a number from 0 to %d", UINT16_MAX);
    bt_status status = bt_listen_tcp(c->host, AF_UNSPEC, c->port, &c->listener, err);
    if (status != BT_OK)
        return BT_FAIL(err, status, "%s; %s", err->message,
                       status == BT_BAD_INPUT
                           ? "give --host a name or address of this machine"
                           : "give another --host or --port, or --port 0 for any free one");
    char own_name[NI_MAXHOST] = "";
    gethostname(own_name, sizeof own_name - 1);
    const char *address = c->listener.address;
    const char *host =
        strcmp(address, "0.0.0.0") == 0 || strcmp(address, "::") == 0 ? own_name : c->host;
    c->url = bt_path_format(strchr(host, ':') ? "http://[%s]:%d/v1" : "http://%s:%d/v1", host,
                            (int)c->listener.port);
    return BT_OK;
}

static bt_status load_key(command *c, bt_error *err)
{
    const char *address = c->listener.address;
    if (c->no_key && strncmp(address, "127.", 4) != 0 && strcmp(address, "::1") != 0)
        return BT_FAIL(err, BT_BAD_INPUT, "--no-key is only for a loopback --host: leave one out");
    if (c->no_key)
        return BT_OK;
    if (!c->key_file) {
        BT_TRY(err, bt_state_folder_create(err));
        c->usual_key_file = bt_path_format("%s/serve.key", bt_state_folder().text);
        c->key_file = c->usual_key_file.text;
    }
    return bt_api_key_load(c->key_file, &c->server.key, err);
}

static bt_status announce(const command *c, bt_error *err)
{
    const bt_engine *engine = &c->server.engine;
    long long cache = (long long)engine->sizes.pages * BT_PAGE_TOKENS;
    bt_log(BT_LOG_INFO,
           "serving %s on %s: %s of weights, a context of %lld tokens and a KV cache of %lld",
           c->server.name, engine->device->info.name,
           bt_bytes_text((double)bt_decoder_parameter_bytes(engine->decoder)).text,
           (long long)engine->context, cache);
    if (!engine->tokenizer)
        bt_log(BT_LOG_WARNING,
               "the model keeps no tokenizer, so it takes and gives only token ids");
    if (c->key_file)
        bt_log(BT_LOG_INFO, "the key is in %s", c->key_file);
    bt_status status = BT_OK;
    if (c->json)
        status =
            bt_print_json(json_pack("{ss ss so? sI sI}", "url", c->url.text, "model",
                                    c->server.name, "key_file", json_string(c->key_file), "context",
                                    (json_int_t)engine->context, "cache_tokens", cache),
                          err);
    else
        puts(c->url.text);
    return status == BT_OK ? bt_stdout_flush(err) : status;
}

/* A request takes libmicrohttpd several rounds, and should not wait a decoding step for each. */
static void answer_all(bt_model_server *server)
{
    int64_t before = -1;
    for (int round = 0; round < MOST_ROUNDS && server->calls != before; round++) {
        before = server->calls;
        MHD_run(server->daemon);
    }
}

static bt_status run(bt_model_server *server, bt_error *err)
{
    for (double next_watch = 0; !asked_to_stop;) {
        if (bt_engine_load(&server->engine) == 0) {
            MHD_run_wait(server->daemon, IDLE_MILLISECONDS);
            continue;
        }
        BT_TRY(err, bt_engine_begin_step(&server->engine, err));
        if (bt_clock_seconds() >= next_watch) {
            next_watch = bt_clock_seconds() + watch_seconds;
            BT_EACH(x, server->requests)
                bt_http_request_watch(*x);
        }
        answer_all(server);
        BT_TRY(err, bt_engine_end_step(&server->engine, err));
        BT_EACH(x, server->requests)
            bt_http_request_advance(*x);
        /* On a CPU, begin_step blocks for the whole step, so replies are sent before the next
         * begins. */
        if (server->engine.device->backend->target == BT_TARGET_CPU)
            answer_all(server);
    }
    return BT_OK;
}

static bt_status serve(command *c, char **arguments, bt_error *err)
{
    bool helped;
    BT_TRY(err, parse(c, arguments, &helped, err));
    if (helped)
        return BT_OK;
    bt_model_server *server = &c->server;
    BT_TRY(err, bt_engine_open(&server->engine, c->model, err));
    BT_TRY(err, open_listener(c, err));
    BT_TRY(err, load_key(c, err));
    BT_TRY(err, bt_engine_start(&server->engine, &c->flags.options, err));
    BT_TRY(err, bt_decoder_warm_up(server->engine.decoder, err));
    BT_TRY(err, bt_routes_start(server, c->listener.socket, err));
    c->listener.socket = -1;
    server->created = (int64_t)bt_clock_date();
    static const int stops[] = {SIGINT, SIGTERM, SIGUSR1};
    for (size_t i = 0; i < BT_COUNT(stops); i++)
        sigaction(stops[i], &(struct sigaction){.sa_handler = ask_to_stop}, NULL);
    signal(SIGPIPE, SIG_IGN);
    BT_TRY(err, announce(c, err));
    return run(server, err);
}

/* The daemon cannot stop with a connection suspended. */
static void stop(bt_model_server *server)
{
    server->stopping = true;
    BT_EACH(x, server->requests)
        bt_http_request_watch(*x);
    if (server->daemon) {
        answer_all(server);
        MHD_stop_daemon(server->daemon);
    }
    free(server->requests.items);
    free(server->uploads.items);
    bt_engine_close(&server->engine);
}

int bt_serve_command(char **arguments)
{
    command c = {
        .host = "127.0.0.1",
        .port = 8000,
        .flags = BT_ENGINE_DEFAULTS("auto"),
        .listener.socket = -1,
        .server.max_requests = 512,
    };
    bt_error err = {0};
    bt_status status = serve(&c, arguments, &err);
    stop(&c.server);
    bt_listener_close(&c.listener);
    return status == BT_OK ? BT_EXIT_DONE : bt_error_report(&err);
}
