#include <inttypes.h>
#include <string.h>

#include "graph/inspect.h"
#include "graph/signature.h"

static void print_attributes(const bt_node *node, FILE *file)
{
    const char *cursor = node->op->attributes;
    bt_attribute_field field;
    for (const bt_attribute *value = node->attributes; bt_attribute_next(&cursor, &field);
         value++) {
        if (strcmp(field.kind, "real") == 0)
            fprintf(file, " %s=%g", field.name, value->real);
        else
            fprintf(file, " %s=%" PRId64, field.name,
                    strcmp(field.kind, "dim") == 0 ? value->dim.size : value->integer);
    }
}

static void print_node(const bt_graph *g, const bt_node *node, FILE *file)
{
    static const char *const phases[] = {"forward", "backward", "recompute"};
    fprintf(file, "%-9s %s%s", phases[node->origin.phase], g->scopes.items[node->origin.scope].text,
            node->op->name);
    for (int i = 0; i < BT_MAX_OPERANDS; i++)
        if (node->in[i])
            fprintf(file, " %%%u", node->in[i]);
    if (node->form.signature[0])
        fprintf(file, " (%s)", node->form.signature);
    print_attributes(node, file);
    fputs(" ->", file);
    for (int i = 0; i < BT_MAX_OUTPUTS; i++) {
        if (node->out[i])
            fprintf(file, " %%%u:%s", node->out[i], bt_type_text(bt_type_of(g, node->out[i])).text);
        if (node->in[BT_RESIDUAL(i)])
            fprintf(file, "+%%%u", node->in[BT_RESIDUAL(i)]);
    }
    fputc('\n', file);
}

void bt_graph_print(const bt_graph *g, FILE *file)
{
    static const char *const kinds[] = {"input", "weight", "weight", "gradient", "boundary"};
    BT_EACH(io, g->ios)
        if (io->in)
            fprintf(file, "%-9s %s -> %%%u:%s\n", kinds[io->kind], io->name.text, io->in,
                    bt_type_text(bt_type_of(g, io->in)).text);
    BT_EACH(node, g->nodes)
        print_node(g, node, file);
    BT_EACH(io, g->ios)
        if (io->out)
            fprintf(file, "%-9s %s %%%u\n", "result", io->name.text, io->out);
}
