/* Expressions, by recursive descent with Jinja's precedence: a filter binds tighter than any binary
 * operator, and ~ tighter than +. */
#include "base/array.h"
#include "tokenizer/jinja/syntax.h"

typedef jinja_node *rule(jinja_parser *p);

jinja_node *bt_jinja_node(jinja_parser *p, jinja_node fields)
{
    jinja_node *node = bt_jinja_allocate(p->c, sizeof *node);
    *node = fields;
    node->line = p->c->line;
    return node;
}

static bt_var advance(jinja_parser *p)
{
    bt_var value = p->token->value;
    p->c->line = p->token->line;
    p->token = p->token->next;
    return value;
}

static bool is_word(const jinja_token *token, const char *word)
{
    return (token->kind == JINJA_TOKEN_NAME || token->kind == JINJA_TOKEN_SYMBOL) &&
           bt_var_is(token->value, word);
}

bool bt_jinja_sees(const jinja_parser *p, const char *word)
{
    return is_word(p->token, word);
}

bool bt_jinja_accept(jinja_parser *p, const char *word)
{
    bool found = bt_jinja_sees(p, word);
    if (found)
        advance(p);
    return found;
}

static _Noreturn void unexpected(jinja_parser *p, const char *expected)
{
    bt_var found =
        p->token->kind == JINJA_TOKEN_LITERAL ? BT_VAR_LITERAL("a literal") : p->token->value;
    advance(p);
    bt_jinja_fail(p->c, "expected %s, not %.*s", expected, JINJA_SHOWN(found));
}

void bt_jinja_expect(jinja_parser *p, const char *word)
{
    if (!bt_jinja_accept(p, word))
        unexpected(p, word);
}

bt_var bt_jinja_expect_kind(jinja_parser *p, jinja_token_kind kind)
{
    if (p->token->kind != kind)
        unexpected(p, kind == JINJA_TOKEN_NAME ? "a name" : "the end of the tag");
    return advance(p);
}

/* Goes on to the next item before `closer`. A last comma is allowed. */
static bool has_item(jinja_parser *p, const char *closer, bool is_first)
{
    if (!is_first && !bt_jinja_sees(p, closer))
        bt_jinja_expect(p, ",");
    return !bt_jinja_accept(p, closer);
}

static jinja_node *parse_items(jinja_parser *p, jinja_node_kind kind, const char *closer)
{
    jinja_node *node = bt_jinja_node(p, (jinja_node){.kind = kind});
    for (jinja_node **link = &node->a; has_item(p, closer, !node->a); link = &(*link)->next) {
        *link = bt_jinja_parse_expression(p);
        if (kind == JINJA_DICT) {
            bt_jinja_expect(p, ":");
            link = &(*link)->next;
            *link = bt_jinja_parse_expression(p);
        }
    }
    return node;
}

static jinja_node *parse_arguments(jinja_parser *p)
{
    jinja_node *first = NULL;
    for (jinja_node **link = &first; has_item(p, ")", !first); link = &(*link)->next) {
        if (bt_jinja_sees(p, "*") || bt_jinja_sees(p, "**")) {
            *link = bt_jinja_node(p, (jinja_node){JINJA_UNPACK, .value = advance(p)});
            (*link)->a = bt_jinja_parse_expression(p);
        } else if (p->token->kind == JINJA_TOKEN_NAME && is_word(p->token->next, "=")) {
            *link = bt_jinja_node(p, (jinja_node){JINJA_KEYWORD, .value = advance(p)});
            advance(p);
            (*link)->a = bt_jinja_parse_expression(p);
        } else {
            *link = bt_jinja_parse_expression(p);
        }
    }
    return first;
}

static jinja_node *parse_literal(jinja_parser *p)
{
    bt_var value = advance(p);
    while (value.kind == BT_VAR_STRING && p->token->kind == JINJA_TOKEN_LITERAL &&
           p->token->value.kind == BT_VAR_STRING) {
        jinja_buffer joined = {0};
        bt_var next = advance(p);
        bt_jinja_write(p->c, &joined, value.text, value.count);
        bt_jinja_write(p->c, &joined, next.text, next.count);
        value = jinja_string_of(joined);
    }
    return bt_jinja_node(p, (jinja_node){JINJA_LITERAL, .value = value});
}

static jinja_node *parse_primary(jinja_parser *p)
{
    if (p->token->kind == JINJA_TOKEN_LITERAL)
        return parse_literal(p);
    if (bt_jinja_accept(p, "true") || bt_jinja_accept(p, "True"))
        return bt_jinja_node(p, (jinja_node){JINJA_LITERAL, .value = bt_var_bool(true)});
    if (bt_jinja_accept(p, "false") || bt_jinja_accept(p, "False"))
        return bt_jinja_node(p, (jinja_node){JINJA_LITERAL, .value = bt_var_bool(false)});
    if (bt_jinja_accept(p, "none") || bt_jinja_accept(p, "None"))
        return bt_jinja_node(p, (jinja_node){JINJA_LITERAL, .value = {.kind = BT_VAR_NONE}});
    if (p->token->kind == JINJA_TOKEN_NAME)
        return bt_jinja_node(p, (jinja_node){JINJA_NAME, .value = advance(p)});
    if (bt_jinja_accept(p, "["))
        return parse_items(p, JINJA_LIST, "]");
    if (bt_jinja_accept(p, "{"))
        return parse_items(p, JINJA_DICT, "}");
    if (!bt_jinja_accept(p, "("))
        unexpected(p, "an expression");
    jinja_node *node = bt_jinja_sees(p, ")") ? bt_jinja_node(p, (jinja_node){.kind = JINJA_TUPLE})
                                             : bt_jinja_parse_tuple(p);
    bt_jinja_expect(p, ")");
    return node;
}

static jinja_node *parse_bound(jinja_parser *p)
{
    return bt_jinja_sees(p, ":") || bt_jinja_sees(p, "]") ? NULL : bt_jinja_parse_expression(p);
}

static jinja_node *parse_subscript(jinja_parser *p, jinja_node *owner)
{
    jinja_node *node = bt_jinja_node(p, (jinja_node){JINJA_SUBSCRIPT, .a = owner});
    node->b = bt_jinja_sees(p, ":") ? NULL : bt_jinja_parse_expression(p);
    if (bt_jinja_accept(p, ":")) {
        node->kind = JINJA_SLICE;
        node->c = parse_bound(p);
        node->d = bt_jinja_accept(p, ":") ? parse_bound(p) : NULL;
    }
    bt_jinja_expect(p, "]");
    return node;
}

static jinja_node *parse_postfix(jinja_parser *p, jinja_node *node)
{
    for (;;) {
        if (bt_jinja_accept(p, "["))
            node = parse_subscript(p, node);
        else if (bt_jinja_accept(p, "("))
            node = bt_jinja_node(p, (jinja_node){JINJA_CALL, .a = node, .b = parse_arguments(p)});
        else if (!bt_jinja_accept(p, "."))
            return node;
        else if (p->token->value.kind == BT_VAR_INT)
            node =
                bt_jinja_node(p, (jinja_node){JINJA_SUBSCRIPT, .a = node, .b = parse_literal(p)});
        else
            node = bt_jinja_node(p, (jinja_node){JINJA_ATTRIBUTE,
                                                 .value = bt_jinja_expect_kind(p, JINJA_TOKEN_NAME),
                                                 .a = node});
    }
}

jinja_node *bt_jinja_parse_filter(jinja_parser *p, jinja_node *operand)
{
    jinja_node *node = bt_jinja_node(
        p, (jinja_node){JINJA_FILTER, .value = bt_jinja_expect_kind(p, JINJA_TOKEN_NAME),
                        .a = operand});
    node->b = bt_jinja_accept(p, "(") ? parse_arguments(p) : NULL;
    return node;
}

/* A test may take one argument without parentheses, as in `x is sameas false`. */
static jinja_node *parse_test(jinja_parser *p, jinja_node *operand)
{
    bool negated = bt_jinja_accept(p, "not");
    jinja_node *node = bt_jinja_node(
        p,
        (jinja_node){JINJA_TEST, .value = bt_jinja_expect_kind(p, JINJA_TOKEN_NAME), .a = operand});
    bool is_name = p->token->kind == JINJA_TOKEN_NAME && !bt_jinja_sees(p, "else") &&
                   !bt_jinja_sees(p, "or") && !bt_jinja_sees(p, "and");
    if (bt_jinja_accept(p, "("))
        node->b = parse_arguments(p);
    else if (is_name || p->token->kind == JINJA_TOKEN_LITERAL || bt_jinja_sees(p, "[") ||
             bt_jinja_sees(p, "{"))
        node->b = parse_postfix(p, parse_primary(p));
    return negated ? bt_jinja_node(p, (jinja_node){JINJA_NOT, .a = node}) : node;
}

static jinja_node *parse_signed(jinja_parser *p)
{
    if (!bt_jinja_sees(p, "-") && !bt_jinja_sees(p, "+"))
        return parse_postfix(p, parse_primary(p));
    bt_jinja_descend(p->c);
    jinja_node *node = bt_jinja_node(p, (jinja_node){JINJA_SIGN, .value = advance(p)});
    node->a = parse_signed(p);
    p->c->depth--;
    return node;
}

static jinja_node *parse_filtered(jinja_parser *p)
{
    for (jinja_node *node = parse_signed(p);;) {
        if (bt_jinja_accept(p, "|"))
            node = bt_jinja_parse_filter(p, node);
        else if (bt_jinja_accept(p, "is"))
            node = parse_test(p, node);
        else
            return node;
    }
}

static bool sees_any(const jinja_parser *p, const char *const *words)
{
    while (*words && !bt_jinja_sees(p, *words))
        words++;
    return *words != NULL;
}

static jinja_node *parse_binary(jinja_parser *p, size_t level)
{
    static const char *const levels[][5] = {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}};
    if (level == BT_COUNT(levels))
        return parse_filtered(p);
    jinja_node *node = parse_binary(p, level + 1);
    while (sees_any(p, levels[level])) {
        node = bt_jinja_node(p, (jinja_node){JINJA_BINARY, .value = advance(p), .a = node});
        node->b = parse_binary(p, level + 1);
    }
    return node;
}

static jinja_node *parse_comparison(jinja_parser *p)
{
    static const char *const operators[] = {"==", "!=", "<", "<=", ">", ">=", "in", NULL};
    jinja_node *first = parse_binary(p, 0), *chain = NULL;
    for (jinja_node **link = &chain;; link = &(*link)->next) {
        bool negated = is_word(p->token->next, "in") && bt_jinja_accept(p, "not");
        if (!sees_any(p, operators))
            return chain ? bt_jinja_node(p, (jinja_node){JINJA_COMPARE, .a = first, .b = chain})
                         : first;
        bt_var symbol = advance(p);
        *link = bt_jinja_node(
            p, (jinja_node){JINJA_KEYWORD, .value = negated ? BT_VAR_LITERAL("not in") : symbol});
        (*link)->a = parse_binary(p, 0);
    }
}

static jinja_node *parse_not(jinja_parser *p)
{
    bt_jinja_descend(p->c);
    jinja_node *node = bt_jinja_accept(p, "not")
                           ? bt_jinja_node(p, (jinja_node){JINJA_NOT, .a = parse_not(p)})
                           : parse_comparison(p);
    p->c->depth--;
    return node;
}

static jinja_node *parse_and(jinja_parser *p)
{
    jinja_node *node = parse_not(p);
    while (bt_jinja_accept(p, "and"))
        node = bt_jinja_node(p, (jinja_node){JINJA_AND, .a = node, .b = parse_not(p)});
    return node;
}

static jinja_node *parse_or(jinja_parser *p)
{
    jinja_node *node = parse_and(p);
    while (bt_jinja_accept(p, "or"))
        node = bt_jinja_node(p, (jinja_node){JINJA_OR, .a = node, .b = parse_and(p)});
    return node;
}

jinja_node *bt_jinja_parse_expression(jinja_parser *p)
{
    bt_jinja_descend(p->c);
    jinja_node *node = parse_or(p);
    while (bt_jinja_accept(p, "if")) {
        node = bt_jinja_node(p, (jinja_node){JINJA_CHOICE, .a = parse_or(p), .b = node});
        node->c = bt_jinja_accept(p, "else") ? bt_jinja_parse_expression(p) : NULL;
    }
    p->c->depth--;
    return node;
}

static jinja_node *parse_commas(jinja_parser *p, rule *parse_item)
{
    jinja_node *first = parse_item(p);
    if (!bt_jinja_sees(p, ","))
        return first;
    for (jinja_node *last = first;
         bt_jinja_accept(p, ",") && p->token->kind != JINJA_TOKEN_CLOSE && !bt_jinja_sees(p, ")");
         last = last->next)
        last->next = parse_item(p);
    return bt_jinja_node(p, (jinja_node){JINJA_TUPLE, .a = first});
}

jinja_node *bt_jinja_parse_tuple(jinja_parser *p)
{
    return parse_commas(p, bt_jinja_parse_expression);
}

jinja_node *bt_jinja_parse_unconditional(jinja_parser *p)
{
    return parse_commas(p, parse_or);
}
