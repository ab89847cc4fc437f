/* The syntax tree of a template, and its parser. */
#ifndef BT_TOKENIZER_JINJA_SYNTAX_H
#define BT_TOKENIZER_JINJA_SYNTAX_H

#include "tokenizer/jinja/lexer.h"

/* The comments name a node's `value` and its children a, b, c and d. A child in brackets is a chain
 * through `next`. */
typedef enum {
    JINJA_LITERAL,   /* value */
    JINJA_NAME,      /* name */
    JINJA_LIST,      /* [items] */
    JINJA_TUPLE,     /* [items] */
    JINJA_DICT,      /* [keys and values in turn] */
    JINJA_ATTRIBUTE, /* name; owner */
    JINJA_SUBSCRIPT, /* owner, key */
    JINJA_SLICE,     /* owner, start, stop, step */
    JINJA_CALL,      /* callee, [arguments] */
    JINJA_FILTER,    /* name; operand, [arguments].  */
    JINJA_TEST,      /* name; operand, [arguments] */
    JINJA_KEYWORD,   /* name; argument, or a parameter's default */
    JINJA_UNPACK,    /* symbol, * or **; argument */
    JINJA_NOT,       /* operand */
    JINJA_SIGN,      /* symbol; operand */
    JINJA_AND,       /* left, right */
    JINJA_OR,        /* left, right */
    JINJA_BINARY,    /* symbol; left, right */
    JINJA_COMPARE,   /* first, [keywords whose names are operators] */
    JINJA_CHOICE,    /* condition, then, else */
    JINJA_CAPTURE,   /* [statements], whose output is the value */

    JINJA_PRINT,      /* expression */
    JINJA_IF,         /* condition, [then], [else] */
    JINJA_FOR,        /* target, keyword of the iterable (a) and the filter (b), [body], [else] */
    JINJA_SET,        /* target, expression */
    JINJA_MACRO,      /* name; [keywords], [body] */
    JINJA_WITH,       /* [keywords], [body] */
    JINJA_GENERATION, /* [body] */
    JINJA_BREAK,
    JINJA_CONTINUE,
} jinja_node_kind;

typedef struct jinja_node {
    jinja_node_kind kind;
    int line;
    bt_var value;
    struct jinja_node *a, *b, *c, *d, *next;
} jinja_node;

typedef struct {
    jinja_context *c;
    const jinja_token *token;
    int loops; /* around the statement, within its macro or block */
} jinja_parser;

/* parse_statements.c */
jinja_node *bt_jinja_parse_template(jinja_parser *p);

/* parse_expressions.c. Commas make a tuple in the first two, and the second stops before `if`. */
jinja_node *bt_jinja_parse_tuple(jinja_parser *p);
jinja_node *bt_jinja_parse_unconditional(jinja_parser *p);
jinja_node *bt_jinja_parse_expression(jinja_parser *p);
jinja_node *bt_jinja_parse_filter(jinja_parser *p, jinja_node *operand); /* after its '|' */

jinja_node *bt_jinja_node(jinja_parser *p, jinja_node fields);

/* Each matches a name or a symbol. */
bool bt_jinja_sees(const jinja_parser *p, const char *word);
bool bt_jinja_accept(jinja_parser *p, const char *word);
void bt_jinja_expect(jinja_parser *p, const char *word);

bt_var bt_jinja_expect_kind(jinja_parser *p, jinja_token_kind kind);

#endif
