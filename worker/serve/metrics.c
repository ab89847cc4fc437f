#include "worker/serve/metrics.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/files.h"
#include "proto/prometheus.h"

static const double bounds[BT_HISTOGRAM_BOUNDS] = {0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5,
                                                   1,     2.5,  5,     10,   30,  60,   300};

void bt_histogram_add(bt_histogram *histogram, double seconds)
{
    for (int i = 0; i < BT_HISTOGRAM_BOUNDS; i++)
        histogram->within[i] += seconds <= bounds[i];
    histogram->count++;
    histogram->sum += seconds;
}

static void print_histogram(bt_prometheus out, const char *name, const char *help,
                            const bt_histogram *h)
{
    bt_path bucket = bt_path_format("%s_bucket", name);
    bt_prometheus_family(out, name, "histogram", help);
    for (int i = 0; i < BT_HISTOGRAM_BOUNDS; i++)
        bt_prometheus_sample(out, bucket.text,
                             (bt_label[]){{"le", bt_path_format("%g", bounds[i]).text}, {0}},
                             (double)h->within[i]);
    bt_prometheus_sample(out, bucket.text, (bt_label[]){{"le", "+Inf"}, {0}}, (double)h->count);
    bt_prometheus_sample(out, bt_path_format("%s_sum", name).text, NULL, h->sum);
    bt_prometheus_sample(out, bt_path_format("%s_count", name).text, NULL, (double)h->count);
}

static void print_numbers(bt_prometheus out, const bt_serving_metrics *metrics,
                          const bt_engine *engine)
{
    const bt_scheduler *s = &engine->scheduler;
    const struct {
        const char *name, *help;
        int64_t value;
    } numbers[] = {
        {"running", "Sequences being decoded.", (int64_t)s->running.count},
        {"waiting", "Sequences that wait for a batch slot or for KV cache pages.",
         (int64_t)s->waiting.count},
        {"pages", "Pages of the KV cache, of 16 tokens each.", s->pages},
        {"pages_used", "KV cache pages in use.", s->pool.used},
        {"weight_bytes", "The weights on the device.",
         (int64_t)bt_decoder_parameter_bytes(engine->decoder)},
        {"steps_total", "Forward passes.", s->steps},
        {"prompt_tokens_total", "Tokens of accepted prompts.", engine->prompt_tokens},
        {"prefix_cache_tokens_total", "Tokens whose prefill the prefix cache saved.",
         s->reused_tokens},
        {"generated_tokens_total", "Tokens generated.", engine->generated_tokens},
        {"preemptions_total", "Times that a sequence was pre-empted.", s->preemptions},
        {"cancelled_total", "Requests whose client left.", metrics->cancelled},
    };
    for (size_t i = 0; i < BT_COUNT(numbers); i++) {
        bt_prometheus_family(out, numbers[i].name, NULL, numbers[i].help);
        bt_prometheus_sample(out, numbers[i].name, NULL, (double)numbers[i].value);
    }
}

char *bt_serving_metrics_text(const bt_serving_metrics *metrics, const bt_engine *engine)
{
    char *text = NULL;
    size_t size;
    const bt_prometheus out = {open_memstream(&text, &size), "blutrain_serve_"};
    if (!out.out)
        return NULL;
    print_numbers(out, metrics, engine);
    bt_prometheus_family(out, "responses_total", NULL, "HTTP responses, by status.");
    for (int status = 0; status < BT_HTTP_STATUSES; status++)
        if (metrics->responses[status] > 0)
            bt_prometheus_sample(out, "responses_total",
                                 (bt_label[]){{"code", bt_path_format("%d", status).text}, {0}},
                                 (double)metrics->responses[status]);
    print_histogram(out, "first_token_seconds", "From a request to its first token.",
                    &metrics->first_token);
    print_histogram(out, "completion_seconds", "From a request to the end of its reply.",
                    &metrics->completion);
    if (fclose(out.out) == 0)
        return text;
    free(text);
    return NULL;
}
