#include "data/chat_rows.h"

#include "base/json_data.h"
#include "tokenizer/messages.h"

#define NOT_TRAINED "is not trained on: only those of \"assistant\" are"

void bt_row_warn(bt_error *warning, const char *format, ...)
{
    if (*warning->message)
        return;
    va_list arguments;
    va_start(arguments, format);
    bt_error_set_list(warning, BT_BAD_INPUT, format, arguments);
    va_end(arguments);
}

static bt_status read_weight(const bt_chat_row *chat, bt_var message, bool *trained)
{
    bt_var role = bt_var_get(message, "role"), weight = bt_var_get(message, "weight");
    /* The first release passed loss_weight over. */
    weight = weight.kind || chat->is_legacy ? weight : bt_var_get(message, "loss_weight");
    double value = weight.kind == BT_VAR_FLOAT ? weight.real
                   : weight.kind == BT_VAR_INT || weight.kind == BT_VAR_BOOL
                       ? (double)weight.integer
                       : -1;
    if (weight.kind && value != 0 && value != 1)
        return BT_FAIL(chat->err, BT_BAD_INPUT,
                       "\"weight\" must be 0 or 1, or false or true, without quotes: a message is "
                       "trained on whole or not at all");
    *trained = bt_var_is(role, "assistant") && value != 0;
    int shown = (int)BT_MIN(role.count, 60);
    if (!bt_role_is_usual(role))
        bt_row_warn(chat->warning, "a message with the unknown role \"%.*s\" " NOT_TRAINED, shown,
                    role.text);
    if (value == 1 && !*trained)
        bt_row_warn(chat->warning,
                    "a message with a \"weight\" of 1 and the role \"%.*s\" " NOT_TRAINED, shown,
                    role.text);
    return BT_OK;
}

static bt_status add_message(bt_chat_row *chat, bt_var given, bool takes_sharegpt)
{
    if (chat->count == chat->capacity) {
        chat->capacity = 2 * chat->capacity + 8;
        bt_var *messages = bt_var_allocate(chat->arena, chat->capacity);
        bool *trained = bt_bump_allocate(chat->arena, chat->capacity);
        if (!messages || !trained)
            return BT_OUT_OF_MEMORY(chat->err);
        for (size_t i = 0; i < chat->count; i++) {
            messages[i] = chat->messages[i];
            trained[i] = chat->trained[i];
        }
        chat->messages = messages;
        chat->trained = trained;
    }
    bt_var *message = &chat->messages[chat->count];
    BT_TRY(chat->err,
           bt_message_read(given, (bt_message_options){chat->keeps_parts, takes_sharegpt},
                           chat->arena, message, chat->err));
    return read_weight(chat, *message, &chat->trained[chat->count++]);
}

bt_status bt_chat_row_add_messages(bt_chat_row *chat, bt_var messages, bool takes_sharegpt)
{
    /* Tables often hold nested columns as JSON strings. */
    if (messages.kind == BT_VAR_STRING &&
        bt_json_parse_once(messages.text, messages.count, chat->arena, &messages, chat->err) !=
            BT_OK)
        return bt_error_prefix(chat->err, "the messages are a string, and not a list");
    for (size_t i = 0; messages.kind == BT_VAR_LIST && i < messages.count; i++)
        BT_TRY(chat->err, add_message(chat, messages.items[i], takes_sharegpt));
    return BT_OK;
}

bt_status bt_chat_row_add(bt_chat_row *chat, bt_var value, const char *role)
{
    if (value.kind == BT_VAR_LIST)
        return bt_chat_row_add_messages(chat, value, true);
    const bt_var turn[] = {BT_VAR_LITERAL("role"), bt_var_text(role), BT_VAR_LITERAL("content"),
                           value};
    return add_message(chat, value.kind == BT_VAR_STRING ? bt_var_dict(turn, 2) : value, true);
}

static bt_var first_role(bt_var messages)
{
    bt_var first = messages.kind == BT_VAR_LIST && messages.count ? *messages.items : (bt_var){0};
    return bt_var_is_given(bt_var_get(first, "role")) ? bt_var_get(first, "role")
                                                      : bt_var_get(first, "from");
}

bool bt_chat_row_opens_with_prompt(bt_var messages)
{
    bt_var role = first_role(messages);
    return bt_var_is(role, "system") || bt_var_is(role, "user") || bt_var_is(role, "human");
}

bt_status bt_chat_row_add_system(bt_chat_row *chat, bt_var system, bt_var following)
{
    if (system.kind != BT_VAR_STRING || !system.count || bt_var_is(first_role(following), "system"))
        return BT_OK;
    return bt_chat_row_add(chat, system, "system");
}

bt_status bt_chat_row_add_instruction(bt_chat_row *chat, bt_var history, bt_var instruction,
                                      bt_var input)
{
    for (size_t i = 0; history.kind == BT_VAR_LIST && i < history.count; i++) {
        if (history.items[i].kind != BT_VAR_LIST || history.items[i].count != 2)
            return BT_FAIL(chat->err, BT_BAD_INPUT,
                           "\"history\" must be a list of [question, answer]");
        BT_TRY(chat->err, bt_chat_row_add(chat, history.items[i].items[0], "user"));
        BT_TRY(chat->err, bt_chat_row_add(chat, history.items[i].items[1], "assistant"));
    }
    if (input.kind == BT_VAR_STRING && input.count) {
        size_t length = (size_t)instruction.count + 2 + input.count;
        char *joined = bt_bump_allocate(chat->arena, length);
        if (!joined)
            return BT_OUT_OF_MEMORY(chat->err);
        memcpy(mempcpy(mempcpy(joined, instruction.text, instruction.count), "\n\n", 2), input.text,
               input.count);
        instruction = bt_var_string(joined, length);
    }
    return bt_chat_row_add(chat, instruction, "user");
}

bt_status bt_chat_row_conversation(const bt_chat_row *chat, bt_var tools, bt_var arguments,
                                   bt_conversation *out)
{
    bt_error *err = chat->err;
    *out = (bt_conversation){.messages = bt_var_list(chat->messages, chat->count)};
    if (chat->is_legacy)
        return BT_OK;
    out->arguments = arguments;
    if (arguments.kind == BT_VAR_STRING && arguments.count)
        BT_TRY(err, bt_json_parse_once(arguments.text, arguments.count, chat->arena,
                                       &out->arguments, err));
    if (out->arguments.kind != BT_VAR_DICT && out->arguments.count)
        return BT_FAIL(err, BT_BAD_INPUT, "\"chat_template_kwargs\" must be an object");
    return bt_tools_read(tools, chat->arena, &out->tools, err);
}

bt_status bt_chat_row_finish(const bt_chat_row *chat, bt_var tools, bt_var arguments,
                             bt_conversation *out)
{
    if (!chat->count || !memchr(chat->trained, true, chat->count))
        return BT_FAIL(chat->err, BT_BAD_INPUT,
                       "\"messages\" must be a list with a message to learn from, whose \"role\" "
                       "is \"assistant\"; correct or remove the row");
    return bt_chat_row_conversation(chat, tools, arguments, out);
}
