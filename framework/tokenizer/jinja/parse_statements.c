/* Tags, and the text between them. */
#include "base/array.h"
#include "tokenizer/jinja/syntax.h"

static jinja_node *parse_statements(jinja_parser *p);

static void close_tag(jinja_parser *p)
{
    bt_jinja_expect_kind(p, JINJA_TOKEN_CLOSE);
}

/* Ends the opening tag, and stops at the name of the tag that ends or divides the block. */
static jinja_node *parse_body(jinja_parser *p)
{
    bt_jinja_accept(p, ":");
    close_tag(p);
    return parse_statements(p);
}

/* The body of a block that `break` and `continue` cannot leave. */
static jinja_node *parse_closed_body(jinja_parser *p, const char *end)
{
    int loops = p->loops;
    p->loops = 0;
    jinja_node *body = parse_body(p);
    p->loops = loops;
    bt_jinja_expect(p, end);
    return body;
}

static jinja_node *parse_name(jinja_parser *p, jinja_node_kind kind)
{
    return bt_jinja_node(p, (jinja_node){kind, .value = bt_jinja_expect_kind(p, JINJA_TOKEN_NAME)});
}

/* A name, a namespace's attribute, or a tuple of targets. */
static jinja_node *parse_target(jinja_parser *p)
{
    jinja_node *first = NULL, **link = &first;
    bt_jinja_descend(p->c);
    do {
        if (bt_jinja_accept(p, "(")) {
            *link = parse_target(p);
            bt_jinja_expect(p, ")");
        } else {
            *link = parse_name(p, JINJA_NAME);
            if (bt_jinja_accept(p, "."))
                *link = bt_jinja_node(
                    p,
                    (jinja_node){JINJA_ATTRIBUTE,
                                 .value = bt_jinja_expect_kind(p, JINJA_TOKEN_NAME), .a = *link});
        }
        link = &(*link)->next;
    } while (bt_jinja_accept(p, ","));
    p->c->depth--;
    return first->next ? bt_jinja_node(p, (jinja_node){JINJA_TUPLE, .a = first}) : first;
}

static void parse_if(jinja_parser *p, jinja_node *node)
{
    for (;; node = node->c) {
        node->a = bt_jinja_parse_unconditional(p);
        node->b = parse_body(p);
        if (!bt_jinja_accept(p, "elif"))
            break;
        node->c = bt_jinja_node(p, (jinja_node){.kind = JINJA_IF});
    }
    node->c = bt_jinja_accept(p, "else") ? parse_body(p) : NULL;
    bt_jinja_expect(p, "endif");
}

static void parse_for(jinja_parser *p, jinja_node *node)
{
    node->a = parse_target(p);
    bt_jinja_expect(p, "in");
    node->b = bt_jinja_node(p, (jinja_node){JINJA_KEYWORD, .a = bt_jinja_parse_unconditional(p)});
    node->b->b = bt_jinja_accept(p, "if") ? bt_jinja_parse_expression(p) : NULL;
    if (bt_jinja_sees(p, "recursive"))
        bt_jinja_fail(p->c, "a recursive loop is not supported");
    p->loops++;
    node->c = parse_body(p);
    p->loops--;
    node->d = bt_jinja_accept(p, "else") ? parse_body(p) : NULL;
    bt_jinja_expect(p, "endfor");
}

static jinja_node *parse_capture(jinja_parser *p, bool has_filter, const char *end)
{
    jinja_node *capture = bt_jinja_node(p, (jinja_node){.kind = JINJA_CAPTURE}), *value = capture;
    for (; has_filter; has_filter = bt_jinja_accept(p, "|"))
        value = bt_jinja_parse_filter(p, value);
    capture->a = parse_closed_body(p, end);
    return value;
}

static void parse_set(jinja_parser *p, jinja_node *node)
{
    node->a = parse_target(p);
    node->b = bt_jinja_accept(p, "=") ? bt_jinja_parse_tuple(p)
                                      : parse_capture(p, bt_jinja_accept(p, "|"), "endset");
}

static void parse_filter_block(jinja_parser *p, jinja_node *node)
{
    node->a = parse_capture(p, true, "endfilter");
}

static jinja_node *parse_parameters(jinja_parser *p)
{
    jinja_node *first = NULL;
    for (jinja_node **link = &first; p->token->kind == JINJA_TOKEN_NAME; link = &(*link)->next) {
        *link = parse_name(p, JINJA_KEYWORD);
        (*link)->a = bt_jinja_accept(p, "=") ? bt_jinja_parse_expression(p) : NULL;
        if (!bt_jinja_accept(p, ","))
            break;
    }
    return first;
}

static void parse_macro(jinja_parser *p, jinja_node *node)
{
    node->value = bt_jinja_expect_kind(p, JINJA_TOKEN_NAME);
    bt_jinja_expect(p, "(");
    node->a = parse_parameters(p);
    bt_jinja_expect(p, ")");
    const jinja_token *first = p->token;
    node->b = parse_closed_body(p, "endmacro");
    for (; first != p->token; first = first->next) {
        const jinja_token *token = first->next;
        bt_jinja_spend(p->c, 1);
        if (token->kind == JINJA_TOKEN_NAME && !bt_var_is(first->value, ".") &&
            bt_var_is(token->value, "varargs"))
            bt_jinja_fail(p->c, "varargs is not supported");
    }
}

static void parse_with(jinja_parser *p, jinja_node *node)
{
    node->a = parse_parameters(p);
    node->b = parse_body(p);
    bt_jinja_expect(p, "endwith");
}

static void parse_generation(jinja_parser *p, jinja_node *node)
{
    node->a = parse_closed_body(p, "endgeneration");
}

static void parse_jump(jinja_parser *p, jinja_node *node)
{
    if (!p->loops)
        bt_jinja_fail(p->c, "%s is outside a loop",
                      node->kind == JINJA_BREAK ? "break" : "continue");
}

/* NULL at a tag that belongs to the enclosing block. */
static jinja_node *parse_tag(jinja_parser *p)
{
    static const struct {
        const char *name;
        jinja_node_kind kind;
        void (*parse)(jinja_parser *p, jinja_node *node);
    } tags[] = {
        {"if", JINJA_IF, parse_if},
        {"for", JINJA_FOR, parse_for},
        {"set", JINJA_SET, parse_set},
        {"macro", JINJA_MACRO, parse_macro},
        {"with", JINJA_WITH, parse_with},
        {"filter", JINJA_PRINT, parse_filter_block},
        {"generation", JINJA_GENERATION, parse_generation},
        {"break", JINJA_BREAK, parse_jump},
        {"continue", JINJA_CONTINUE, parse_jump},
    };
    for (size_t i = 0; i < BT_COUNT(tags); i++) {
        if (!bt_jinja_accept(p, tags[i].name))
            continue;
        jinja_node *node = bt_jinja_node(p, (jinja_node){.kind = tags[i].kind});
        tags[i].parse(p, node);
        close_tag(p);
        return node;
    }
    bt_var name = p->token->value;
    if (p->token->kind == JINJA_TOKEN_NAME &&
        (bt_jinja_sees(p, "else") || bt_jinja_sees(p, "elif") || strncmp(name.text, "end", 3) == 0))
        return NULL;
    name = bt_jinja_expect_kind(p, JINJA_TOKEN_NAME);
    bt_jinja_fail(p->c, "the tag %.*s is not supported", JINJA_SHOWN(name));
}

static jinja_node *parse_statements(jinja_parser *p)
{
    jinja_node *first = NULL;
    bt_jinja_descend(p->c);
    for (jinja_node **link = &first; p->token->kind != JINJA_TOKEN_END; link = &(*link)->next) {
        jinja_token_kind kind = p->token->kind;
        bt_var text = bt_jinja_expect_kind(p, kind);
        *link = kind == JINJA_TOKEN_TAG ? parse_tag(p)
                                        : bt_jinja_node(p, (jinja_node){.kind = JINJA_PRINT});
        if (!*link)
            break;
        if (kind == JINJA_TOKEN_TEXT) {
            (*link)->a = bt_jinja_node(p, (jinja_node){JINJA_LITERAL, .value = text});
        } else if (kind == JINJA_TOKEN_PRINT) {
            (*link)->a = bt_jinja_parse_tuple(p);
            close_tag(p);
        }
    }
    p->c->depth--;
    return first;
}

jinja_node *bt_jinja_parse_template(jinja_parser *p)
{
    jinja_node *body = parse_statements(p);
    if (p->token->kind != JINJA_TOKEN_END)
        bt_jinja_fail(p->c, "the tag %.*s belongs to no block", JINJA_SHOWN(p->token->value));
    return body;
}
