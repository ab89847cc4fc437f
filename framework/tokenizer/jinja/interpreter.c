/* Runs a template by walking its syntax tree. */
#include <stdlib.h>

#include "tokenizer/jinja/builtins.h"
#include "tokenizer/jinja/jinja.h"
#include "tokenizer/jinja/syntax.h"

enum { SOURCE_MIB_MAX = 1, OUTPUT_MIB_MAX = 64 };

struct bt_jinja {
    bt_bump_arena arena;
    const jinja_node *body;
};

/* A loop's iteration, a macro's call and a block each have one. `if` has none. */
typedef struct scope {
    const struct scope *outer;
    jinja_items variables; /* names and values in turn */
} scope;

typedef struct {
    const jinja_node *macro;
    const scope *outer;
} closure;

typedef struct {
    jinja_context c;
    bt_var inputs;
    const struct tm *now;
    bt_jinja_output *output;   /* a capture's text is written after the rest, and then cut off */
    int captures, generations; /* that are open */
} interpreter;

typedef enum { GOES_ON, BREAKS, CONTINUES } flow;

static bt_var evaluate(interpreter *in, scope *s, const jinja_node *node);
static flow execute(interpreter *in, scope *s, const jinja_node *first);

static scope *open_scope(interpreter *in, const scope *outer)
{
    scope *s = bt_jinja_allocate(&in->c, sizeof *s);
    *s = (scope){.outer = outer};
    return s;
}

static bt_var look_up(interpreter *in, const scope *s, bt_var name)
{
    for (; s; s = s->outer) {
        bt_jinja_spend(&in->c, s->variables.count / 16);
        for (size_t i = 0; i < s->variables.count; i += 2)
            if (bt_var_same_string(s->variables.items[i], name))
                return s->variables.items[i + 1];
    }
    const bt_var *input = bt_jinja_find(&in->c, in->inputs.items, in->inputs.count, name);
    return input ? *input : bt_jinja_global(name);
}

static bt_var capture(interpreter *in, scope *s, const jinja_node *body)
{
    bt_text *text = &in->output->text;
    size_t start = text->count;
    in->captures++;
    execute(in, s, body);
    in->captures--;
    jinja_buffer copy = {0};
    bt_jinja_write(&in->c, &copy, text->items + start, text->count - start);
    text->count = start;
    return jinja_string_of(copy);
}

static bt_var call_macro(interpreter *in, const closure *callee, const jinja_arguments *arguments)
{
    jinja_context *c = &in->c;
    scope *s = open_scope(in, callee->outer);
    size_t index = 0, used = 0;
    for (const jinja_node *parameter = callee->macro->a; parameter;
         parameter = parameter->next, index++) {
        const bt_var *given = index < arguments->positional.count
                                  ? &arguments->positional.items[index]
                                  : bt_jinja_find(c, arguments->keywords.items,
                                                  arguments->keywords.count / 2, parameter->value);
        bt_var missing = {BT_VAR_UNDEFINED, .count = parameter->value.count,
                          .text = parameter->value.text};
        bt_jinja_put(c, &s->variables, parameter->value,
                     given          ? *given
                     : parameter->a ? evaluate(in, s, parameter->a)
                                    : missing);
        used += given != NULL;
    }
    if (used < arguments->positional.count + arguments->keywords.count / 2)
        bt_jinja_fail(c, "the macro %.*s does not take these arguments",
                      JINJA_SHOWN(callee->macro->value));
    return capture(in, s, callee->macro->b);
}

static void unpack(jinja_context *c, bt_var value, bool as_keywords, jinja_arguments *arguments)
{
    if (as_keywords && value.kind != BT_VAR_DICT)
        bt_jinja_reject(c, "**", value);
    bt_var items = bt_jinja_iterate(c, value);
    for (size_t i = 0; i < items.count; i++) {
        if (as_keywords)
            bt_jinja_put(c, &arguments->keywords,
                         bt_jinja_require_string(c, "a keyword", items.items[i]),
                         value.items[2 * i + 1]);
        else
            bt_jinja_push(c, &arguments->positional, items.items[i]);
    }
}

static jinja_arguments evaluate_arguments(interpreter *in, scope *s, const jinja_node *node)
{
    jinja_arguments arguments = {0};
    for (; node; node = node->next) {
        if (node->kind == JINJA_KEYWORD)
            bt_jinja_put(&in->c, &arguments.keywords, node->value, evaluate(in, s, node->a));
        else if (node->kind == JINJA_UNPACK)
            unpack(&in->c, evaluate(in, s, node->a), bt_var_is(node->value, "**"), &arguments);
        else
            bt_jinja_push(&in->c, &arguments.positional, evaluate(in, s, node));
    }
    return arguments;
}

/* A call, a filter or a test. */
static bt_var evaluate_call(interpreter *in, scope *s, const jinja_node *node)
{
    jinja_context *c = &in->c;
    bt_var first = evaluate(in, s, node->a);
    jinja_arguments arguments = evaluate_arguments(in, s, node->b);
    if (node->kind == JINJA_FILTER)
        return bt_jinja_apply_filter(c, node->value, first, &arguments);
    if (node->kind == JINJA_TEST)
        return bt_var_bool(bt_jinja_apply_test(c, node->value, first, &arguments));
    if (first.kind == JINJA_CLOSURE)
        return call_macro(in, first.object, &arguments);
    if (first.kind == JINJA_METHOD)
        return bt_jinja_call_method(c, first.items[0], first.items[1], &arguments);
    if (first.kind != JINJA_FUNCTION)
        bt_jinja_reject(c, "a call", first);
    return bt_jinja_call_function(c, first, &arguments, in->now);
}

static bt_var evaluate_dict(interpreter *in, scope *s, const jinja_node *node)
{
    jinja_items entries = {0};
    for (const jinja_node *item = node->a; item; item = item->next->next) {
        bt_var key = evaluate(in, s, item);
        bt_jinja_put(&in->c, &entries, key, evaluate(in, s, item->next));
    }
    return bt_var_dict(entries.items, entries.count / 2);
}

static bool evaluate_comparison(interpreter *in, scope *s, const jinja_node *node)
{
    bt_var left = evaluate(in, s, node->a);
    for (const jinja_node *link = node->b; link; link = link->next) {
        bt_var right = evaluate(in, s, link->a);
        if (!bt_jinja_compare(&in->c, link->value, left, right))
            return false;
        left = right;
    }
    return true;
}

/* The nodes that start from the value of their first child. */
static bt_var evaluate_operation(interpreter *in, scope *s, const jinja_node *node)
{
    jinja_context *c = &in->c;
    bt_var first = evaluate(in, s, node->a);
    switch (node->kind) {
    case JINJA_ATTRIBUTE:
        return bt_jinja_attribute(c, first, node->value);
    case JINJA_SUBSCRIPT:
        return bt_jinja_subscript(c, first, evaluate(in, s, node->b));
    case JINJA_SLICE: {
        bt_var start = evaluate(in, s, node->b), stop = evaluate(in, s, node->c);
        return bt_jinja_slice(c, first, start, stop, evaluate(in, s, node->d));
    }
    case JINJA_NOT:
        return bt_var_bool(!bt_jinja_truth(first));
    case JINJA_SIGN:
        if (!jinja_is_number(first))
            bt_jinja_reject(c, "a sign", first);
        return bt_jinja_binary(c, BT_VAR_LITERAL("*"), first,
                               bt_var_int(bt_var_is(node->value, "-") ? -1 : 1));
    case JINJA_AND:
    case JINJA_OR:
        return bt_jinja_truth(first) == (node->kind == JINJA_OR) ? first : evaluate(in, s, node->b);
    case JINJA_CHOICE:
        return bt_jinja_truth(first) ? evaluate(in, s, node->b)
               : node->c             ? evaluate(in, s, node->c)
                                     : (bt_var){0};
    default:
        return bt_jinja_binary(c, node->value, first, evaluate(in, s, node->b));
    }
}

static bt_var evaluate_node(interpreter *in, scope *s, const jinja_node *node)
{
    switch (node->kind) {
    case JINJA_LITERAL:
        return node->value;
    case JINJA_NAME:
        return look_up(in, s, node->value);
    case JINJA_LIST:
    case JINJA_TUPLE:
        return jinja_flagged(jinja_list_of(evaluate_arguments(in, s, node->a).positional),
                             node->kind == JINJA_TUPLE ? JINJA_IS_TUPLE : 0);
    case JINJA_DICT:
        return evaluate_dict(in, s, node);
    case JINJA_CALL:
    case JINJA_FILTER:
    case JINJA_TEST:
        return evaluate_call(in, s, node);
    case JINJA_COMPARE:
        return bt_var_bool(evaluate_comparison(in, s, node));
    case JINJA_CAPTURE:
        return capture(in, open_scope(in, s), node->a);
    default:
        return evaluate_operation(in, s, node);
    }
}

/* An absent node, such as a slice's missing bound, is none. */
static bt_var evaluate(interpreter *in, scope *s, const jinja_node *node)
{
    if (!node)
        return JINJA_NONE;
    in->c.line = node->line;
    bt_jinja_descend(&in->c);
    bt_var value = evaluate_node(in, s, node);
    in->c.depth--;
    return value;
}

static void assign(interpreter *in, scope *s, const jinja_node *target, bt_var value)
{
    jinja_context *c = &in->c;
    if (target->kind == JINJA_NAME) {
        bt_jinja_put(c, &s->variables, target->value, value);
    } else if (target->kind == JINJA_ATTRIBUTE) {
        bt_var owner = evaluate(in, s, target->a);
        if (owner.kind != JINJA_NAMESPACE)
            bt_jinja_reject(c, "setting an attribute", owner);
        bt_jinja_put(c, owner.object, target->value, value);
    } else {
        bt_var items = bt_jinja_iterate(c, value);
        size_t count = 0;
        for (target = target->a; target && count < items.count; target = target->next)
            assign(in, s, target, items.items[count++]);
        if (target || count < items.count)
            bt_jinja_fail(c, "%u values do not fit the names that unpack them", items.count);
    }
}

/* Nothing that an iteration sets is seen by the next. */
static flow execute_for(interpreter *in, scope *outer, const jinja_node *node)
{
    jinja_context *c = &in->c;
    scope *s = open_scope(in, outer);
    jinja_loop *loop = bt_jinja_allocate(c, sizeof *loop);
    bt_var items = bt_jinja_iterate(c, evaluate(in, outer, node->b->a));
    jinja_items kept = {0};
    for (size_t i = 0; node->b->b && i < items.count; i++) {
        assign(in, s, node->a, items.items[i]);
        if (bt_jinja_truth(evaluate(in, s, node->b->b)))
            bt_jinja_push(c, &kept, items.items[i]);
    }
    *loop = (jinja_loop){.items = node->b->b ? jinja_list_of(kept) : items};
    bool ran_through = false;
    for (; loop->index < loop->items.count; loop->index++) {
        s->variables.count = 0;
        bt_jinja_put(c, &s->variables, BT_VAR_LITERAL("loop"),
                     (bt_var){JINJA_LOOP, .object = loop});
        assign(in, s, node->a, loop->items.items[loop->index]);
        flow next = execute(in, s, node->c);
        ran_through |= next == GOES_ON;
        if (next == BREAKS || loop->index + 1 == loop->items.count)
            break;
    }
    /* As in Jinja, `else` also runs if every iteration was left by break or continue. */
    s->variables.count = 0;
    return ran_through ? GOES_ON : execute(in, s, node->d);
}

static void print(interpreter *in, bt_var value)
{
    bt_var text = bt_jinja_str(&in->c, value);
    if (in->output->text.count + text.count > (size_t)OUTPUT_MIB_MAX << 20)
        bt_jinja_fail(&in->c, "it passes the limit of %d MiB of output", OUTPUT_MIB_MAX);
    if (!bt_text_append(&in->output->text, text.text, text.count))
        bt_jinja_fail_for_memory(&in->c);
}

static void execute_generation(interpreter *in, scope *s, const jinja_node *node)
{
    bt_jinja_output *output = in->output;
    size_t start = output->text.count;
    in->generations++;
    execute(in, open_scope(in, s), node->a);
    in->generations--;
    bool is_marked = !in->captures && !in->generations && output->text.count > start;
    if (is_marked && !BT_PUSH(output->generation, (bt_text_range){start, output->text.count}))
        bt_jinja_fail_for_memory(&in->c);
}

static flow execute_with(interpreter *in, scope *outer, const jinja_node *node)
{
    scope *s = open_scope(in, outer);
    s->variables = evaluate_arguments(in, outer, node->a).keywords;
    return execute(in, s, node->b);
}

static void define_macro(interpreter *in, scope *s, const jinja_node *node)
{
    closure *macro = bt_jinja_allocate(&in->c, sizeof *macro);
    *macro = (closure){node, s};
    bt_jinja_put(&in->c, &s->variables, node->value, (bt_var){JINJA_CLOSURE, .object = macro});
}

static flow execute(interpreter *in, scope *s, const jinja_node *first)
{
    flow next = GOES_ON;
    bt_jinja_descend(&in->c);
    for (const jinja_node *node = first; node && next == GOES_ON; node = node->next) {
        if (node->kind == JINJA_PRINT)
            print(in, evaluate(in, s, node->a));
        else if (node->kind == JINJA_IF)
            next = execute(in, s, bt_jinja_truth(evaluate(in, s, node->a)) ? node->b : node->c);
        else if (node->kind == JINJA_FOR)
            next = execute_for(in, s, node);
        else if (node->kind == JINJA_SET)
            assign(in, s, node->a, evaluate(in, s, node->b));
        else if (node->kind == JINJA_MACRO)
            define_macro(in, s, node);
        else if (node->kind == JINJA_WITH)
            next = execute_with(in, s, node);
        else if (node->kind == JINJA_GENERATION)
            execute_generation(in, s, node);
        else
            next = node->kind == JINJA_BREAK ? BREAKS : CONTINUES;
    }
    in->c.depth--;
    return next;
}

bt_status bt_jinja_render(const bt_jinja *template, bt_var variables, const struct tm *now,
                          bool is_probe, bt_jinja_output *output, bt_error *err)
{
    output->text.count = output->generation.count = 0;
    bt_bump_reset(&output->scratch);
    if (!BT_RESERVE(output->text, 1))
        return BT_OUT_OF_MEMORY(err);
    interpreter in = {
        {&output->scratch, .err = err, .is_probe = is_probe}, variables, now, .output = output};
    if (setjmp(in.c.escape))
        return err->status;
    execute(&in, open_scope(&in, NULL), template->body);
    return BT_OK;
}

void bt_jinja_output_release(bt_jinja_output *output)
{
    free(output->text.items);
    free(output->generation.items);
    bt_bump_release(&output->scratch);
}

/* Jinja reads any line end as LF, and drops one at the end of the template. */
static bt_status parse(bt_jinja *template, const char *source, size_t length, bt_error *err)
{
    jinja_context c = {&template->arena, .line = 1, .err = err};
    if (setjmp(c.escape))
        return err->status;
    char *copy = bt_jinja_allocate(&c, length + 1);
    size_t count = 0;
    for (size_t at = 0; at < length; at++)
        if (source[at] != '\r' || at + 1 == length || source[at + 1] != '\n')
            copy[count++] = (char)(source[at] == '\r' ? '\n' : source[at]);
    count -= count && copy[count - 1] == '\n';
    copy[count] = '\0';
    template->body =
        bt_jinja_parse_template(&(jinja_parser){&c, .token = bt_jinja_lex(&c, copy, count)});
    return BT_OK;
}

bt_status bt_jinja_parse(const char *source, size_t length, bt_jinja **out, bt_error *err)
{
    *out = NULL;
    if (length > (size_t)SOURCE_MIB_MAX << 20)
        return BT_FAIL(err, BT_BAD_INPUT, "it passes the limit of %d MiB", SOURCE_MIB_MAX);
    bt_jinja *template = calloc(1, sizeof *template);
    bt_status status = template ? parse(template, source, length, err) : BT_OUT_OF_MEMORY(err);
    if (status == BT_OK)
        *out = template;
    else
        bt_jinja_destroy(template);
    return status;
}

void bt_jinja_destroy(bt_jinja *template)
{
    if (!template)
        return;
    bt_bump_release(&template->arena);
    free(template);
}
