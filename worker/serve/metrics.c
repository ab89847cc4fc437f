#include "worker/serve/metrics.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PREFIX "blutrain_serve_"

static const double bounds[BT_HISTOGRAM_BOUNDS] = {0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5,
                                                   1,     2.5,  5,     10,   30,  60,   300};

void bt_histogram_add(bt_histogram *histogram, double seconds)
{
    for (int i = 0; i < BT_HISTOGRAM_BOUNDS; i++)
        histogram->within[i] += seconds <= bounds[i];
    histogram->count++;
    histogram->sum += seconds;
}

static void introduce(FILE *out, const char *name, const char *type, const char *help)
{
    fprintf(out, "# HELP " PREFIX "%s %s\n# TYPE " PREFIX "%s %s\n", name, help, name, type);
}

static void print_histogram(FILE *out, const char *name, const char *help, const bt_histogram *h)
{
    introduce(out, name, "histogram", help);
    for (int i = 0; i < BT_HISTOGRAM_BOUNDS; i++)
        fprintf(out, PREFIX "%s_bucket{le=\"%g\"} %" PRId64 "\n", name, bounds[i], h->within[i]);
    fprintf(out, PREFIX "%s_bucket{le=\"+Inf\"} %" PRId64 "\n", name, h->count);
    fprintf(out, PREFIX "%s_sum %.9g\n" PREFIX "%s_count %" PRId64 "\n", name, h->sum, name,
            h->count);
}

static void print_numbers(FILE *out, const bt_serving_metrics *metrics, const bt_engine *engine)
{
    const bt_scheduler *s = &engine->scheduler;
    const struct {
        const char *name, *help;
        int64_t value;
    } numbers[] = {
        {"running", "Texts being written.", (int64_t)s->running.count},
        {"waiting", "Texts that wait for a stream or for pages.", (int64_t)s->waiting.count},
        {"pages", "Pages of the cache, of 16 tokens each.", s->pages},
        {"pages_used", "Pages that hold a text.", s->pages - (int64_t)s->free_pages.count},
        {"weight_bytes", "The weights on the device.",
         (int64_t)bt_decoder_parameter_bytes(engine->decoder)},
        {"steps_total", "Passes through the model.", s->steps},
        {"prompt_tokens_total", "Tokens of accepted prompts.", engine->prompt_tokens},
        {"generated_tokens_total", "Tokens written.", engine->generated_tokens},
        {"preemptions_total", "Times that a text gave up its pages.", s->preemptions},
        {"cancelled_total", "Requests whose client left.", metrics->cancelled},
    };
    for (size_t i = 0; i < BT_COUNT(numbers); i++) {
        const char *name = numbers[i].name;
        introduce(out, name, strstr(name, "_total") ? "counter" : "gauge", numbers[i].help);
        fprintf(out, PREFIX "%s %" PRId64 "\n", name, numbers[i].value);
    }
}

char *bt_serving_metrics_text(const bt_serving_metrics *metrics, const bt_engine *engine)
{
    char *text = NULL;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    if (!out)
        return NULL;
    print_numbers(out, metrics, engine);
    introduce(out, "responses_total", "counter", "HTTP responses, by status.");
    for (int status = 0; status < BT_HTTP_STATUSES; status++)
        if (metrics->responses[status] > 0)
            fprintf(out, PREFIX "responses_total{code=\"%d\"} %" PRId64 "\n", status,
                    metrics->responses[status]);
    print_histogram(out, "first_token_seconds", "From a request to its first token.",
                    &metrics->first_token);
    print_histogram(out, "completion_seconds", "From a request to the end of its reply.",
                    &metrics->completion);
    if (fclose(out) == 0)
        return text;
    free(text);
    return NULL;
}
