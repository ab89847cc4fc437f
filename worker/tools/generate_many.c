#include "worker/tools/generate_many.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/log.h"
#include "worker/serve/reply.h"

/* A reply waits for those before it, so WINDOW bounds the memory. */
enum { FILE_MIB = 1024, WINDOW = 4096, WAITING_PER_STREAM = 4, PROGRESS_SECONDS = 5 };

typedef struct {
    size_t start, length;
    int64_t number;
} line;

typedef struct {
    bt_request request;
    json_t *id; /* the line's own label, or NULL */
} entry;

typedef struct {
    bt_engine *engine;
    const bt_request *defaults;
    const char *path;
    bool as_list;
    bt_text text;
    BT_ARRAY(line) lines; /* that are not blank */
    entry *window;        /* line i is at i % WINDOW */
    size_t submitted, printed;
} batch;

static bt_status find_lines(batch *b, bt_error *err)
{
    BT_TRY(err, bt_text_read_file(b->path, FILE_MIB, &b->text, err));
    if (!bt_text_append(&b->text, "\n", 1))
        return BT_OUT_OF_MEMORY(err);
    for (line l = {0, 0, 1}; l.start < b->text.count; l.start += l.length + 1, l.number++) {
        const char *start = b->text.items + l.start;
        l.length = (size_t)((const char *)memchr(start, '\n', b->text.count - l.start) - start);
        if (strspn(start, " \t") < l.length && !BT_PUSH(b->lines, l))
            return BT_OUT_OF_MEMORY(err);
    }
    if (b->lines.count == 0)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s is empty: write a line such as {\"prompt\": \"Once\"}", b->path);
    return BT_OK;
}

static void release(batch *b, entry *e)
{
    bt_request_release(&e->request, b->engine);
    json_decref(e->id);
    e->id = NULL;
}

/* Lines that give no seed each get their own, or equal prompts would get equal texts. */
static bt_status parse(const batch *b, size_t index, entry *e, bt_error *err)
{
    const line *l = &b->lines.items[index];
    if (bt_request_check_size(b->text.items + l->start, l->length, err) != BT_OK)
        return bt_error_prefix(err, "%s:%lld", b->path, (long long)l->number);
    json_error_t problem;
    json_t *body = json_loadb(b->text.items + l->start, l->length, JSON_ALLOW_NUL, &problem);
    if (!body)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s:%lld: this is not valid JSON (%s); each line must be one whole object, "
                       "as `jq -c` writes them",
                       b->path, (long long)l->number, problem.text);
    *e = (entry){*b->defaults, json_incref(json_object_get(body, "id"))};
    json_object_del(body, "id");
    e->request.chat = json_object_get(body, "messages") != NULL;
    e->request.sampling.seed += index;
    if (bt_request_parse(&e->request, b->engine, body, err) != BT_OK)
        return bt_error_prefix(err, "%s:%lld", b->path, (long long)l->number);
    return BT_OK;
}

static bt_status check_lines(batch *b, bt_error *err)
{
    for (size_t i = 0; i < b->lines.count; i++) {
        BT_TRY(err, parse(b, i, b->window, err));
        release(b, b->window);
    }
    return BT_OK;
}

static bt_status submit_more(batch *b, bt_error *err)
{
    size_t enough = (size_t)b->engine->scheduler.streams * (1 + WAITING_PER_STREAM);
    while (b->submitted < BT_MIN(b->lines.count, b->printed + WINDOW) &&
           bt_engine_load(b->engine) < enough) {
        entry *e = &b->window[b->submitted % WINDOW];
        BT_TRY(err, parse(b, b->submitted++, e, err));
        BT_TRY(err, bt_request_submit(&e->request, b->engine, err));
    }
    return BT_OK;
}

static bt_status print_finished(batch *b, bt_error *err)
{
    for (; b->printed < b->submitted; b->printed++) {
        entry *e = &b->window[b->printed % WINDOW];
        if (!bt_request_is_finished(&e->request))
            break;
        if (b->as_list)
            putchar(b->printed == 0 ? '[' : ',');
        BT_TRY(err, bt_print_json(json_pack("{sO* so so}", "id", e->id, "choices",
                                            bt_reply_choices(b->engine, &e->request), "usage",
                                            bt_reply_usage(&e->request)),
                                  err));
        release(b, e);
    }
    return BT_OK;
}

static bt_status run(batch *b, const bt_engine_options *options, bt_error *err)
{
    BT_TRY(err, find_lines(b, err));
    if (options->cache_tokens)
        b->engine->context =
            BT_MIN(b->engine->context, bt_round_up(options->cache_tokens, BT_PAGE_TOKENS));
    BT_TRY(err, check_lines(b, err));
    BT_TRY(err, bt_engine_start(b->engine, options, err));
    double start = bt_clock_seconds(), next_progress = start + PROGRESS_SECONDS;
    while (b->printed < b->lines.count) {
        BT_TRY(err, submit_more(b, err));
        BT_TRY(err, bt_engine_begin_step(b->engine, err));
        BT_TRY(err, bt_engine_end_step(b->engine, err));
        BT_TRY(err, print_finished(b, err));
        if (bt_clock_seconds() < next_progress && b->printed < b->lines.count)
            continue;
        next_progress = bt_clock_seconds() + PROGRESS_SECONDS;
        bt_log_progress((double)b->printed / (double)b->lines.count,
                        "%zu of %zu requests, %.0f tokens/s", b->printed, b->lines.count,
                        (double)b->engine->generated_tokens / (bt_clock_seconds() - start));
    }
    if (b->as_list)
        puts("]");
    return BT_OK;
}

bt_status bt_generate_many(bt_engine *engine, const bt_engine_options *options,
                           const bt_request *defaults, const char *path, bool as_list,
                           bt_error *err)
{
    batch b = {engine, defaults, path, as_list, .window = calloc(WINDOW, sizeof(entry))};
    bt_status status = b.window ? run(&b, options, err) : BT_OUT_OF_MEMORY(err);
    for (size_t i = 0; b.window && i < WINDOW; i++)
        release(&b, &b.window[i]);
    free(b.window);
    free(b.lines.items);
    free(b.text.items);
    return status;
}
