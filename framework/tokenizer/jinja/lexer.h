/* Splits a template into tokens, and applies its whitespace control. */
#ifndef BT_TOKENIZER_JINJA_LEXER_H
#define BT_TOKENIZER_JINJA_LEXER_H

#include "tokenizer/jinja/context.h"

typedef enum {
    JINJA_TOKEN_END,
    JINJA_TOKEN_TEXT,
    JINJA_TOKEN_PRINT, /* {{ */
    JINJA_TOKEN_TAG,   /* {% */
    JINJA_TOKEN_CLOSE, /* of either */
    JINJA_TOKEN_NAME,
    JINJA_TOKEN_SYMBOL,
    JINJA_TOKEN_LITERAL,
} jinja_token_kind;

typedef struct jinja_token {
    jinja_token_kind kind;
    int line;
    bt_var value;
    const struct jinja_token *next; /* after the end comes the end again */
} jinja_token;

/* The source ends with a zero byte, has LF line ends, and outlives the tokens. */
const jinja_token *bt_jinja_lex(jinja_context *c, const char *source, size_t length);

#endif
