/* Traces an objective's reference model or teacher, in a scope of that name. */
#include <stdlib.h>
#include <string.h>

#include "passes/passes.h"
#include "state/model.h"

/* Under LoRA the reference is the base model, so it reads the trained model's frozen weights. */
static void share_frozen_weights(bt_graph *g, size_t first_node, size_t first_io, bt_value *head)
{
    bt_value *shared = calloc(g->types.count, sizeof *shared);
    if (!shared) {
        bt_graph_fail_allocation(g);
        return;
    }
    for (const bt_graph_io *io = g->ios.items + first_io; io < g->ios.items + g->ios.count; io++) {
        const bt_graph_io *own = bt_graph_io_find(g, bt_name_within_model(io), io->kind);
        shared[io->in] = io->of_frozen_model && own && own->frozen ? own->in : BT_NONE;
    }
    size_t kept = first_io;
    for (size_t i = first_io; i < g->ios.count; i++)
        if (!shared[g->ios.items[i].in])
            g->ios.items[kept++] = g->ios.items[i];
    g->ios.count = kept;
    bt_graph_io_reindex(g);
    for (bt_node *node = g->nodes.items + first_node; node < g->nodes.items + g->nodes.count;
         node++)
        for (int i = 0; i < BT_INPUT_SLOTS; i++)
            node->in[i] = shared[node->in[i]] ? shared[node->in[i]] : node->in[i];
    *head = shared[*head] ? shared[*head] : *head;
    free(shared);
}

/* It is traced as for inference: without the inputs that dropout, auxiliary losses and metrics
 * read. */
static bt_prediction trace_for_inference(bt_graph *g, const bt_model *frozen, const char *scope)
{
    const bt_graph outside = *g;
    g->sample_keys = g->labels = g->loss = BT_NONE;
    g->logit_cap = 0;
    g->length_threshold = 0;
    g->origin.in_frozen_model = true;
    bt_scope_begin(g, scope);
    const bt_prediction prediction = bt_forward(g, frozen);
    bt_scope_end(g);
    g->origin.in_frozen_model = false;
    g->frozen_model.logit_cap = g->logit_cap;
    g->logit_cap = outside.logit_cap;
    g->length_threshold = outside.length_threshold;
    g->sample_keys = outside.sample_keys;
    g->labels = outside.labels;
    g->loss = outside.loss;
    return prediction;
}

bt_prediction bt_forward_frozen(bt_graph *g, const bt_model *model)
{
    if (!model->frozen || g->frozen_model.head || g->depth > 0 || g->nodes.count == 0)
        return (bt_prediction){
            .hidden = bt_graph_fail(g, "bt_forward_frozen needs the objective's .frozen_model, and "
                                       "comes once, after bt_forward and outside any scope")};
    const size_t first_node = g->nodes.count, first_io = g->ios.count;
    g->frozen_model.first_block = g->blocks;
    bt_prediction prediction = trace_for_inference(g, model->frozen, model->frozen_name);
    if (bt_graph_failed(g))
        return (bt_prediction){0};
    for (bt_graph_io *io = g->ios.items + first_io; io < g->ios.items + g->ios.count; io++)
        io->frozen = io->in_base = io->of_frozen_model = bt_graph_io_is_parameter(io);
    if (model->spec->frozen_dtype == BT_SPEC_FROZEN_NF4 &&
        strcmp(model->frozen_name, "teacher") == 0)
        bt_choose_nf4(g, first_io);
    if (model->frozen_is_start)
        share_frozen_weights(g, first_node, first_io, &prediction.head);
    g->frozen_model.head = prediction.head;
    return prediction;
}
