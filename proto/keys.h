/* CURVE keys, secrets and tokens: 32 bytes, written in hexadecimal. */
#ifndef BT_PROTO_KEYS_H
#define BT_PROTO_KEYS_H

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

enum { BT_KEY_BYTES = 32 };

typedef struct {
    char text[2 * BT_KEY_BYTES + 1];
} bt_key;

bt_status bt_key_generate(bt_key *key, bt_error *err);
bt_key bt_key_public(const char *private_key);
bool bt_key_decode(const char *text, uint8_t bytes[BT_KEY_BYTES]);

/* Compares in constant time. An empty secret matches nothing. */
bool bt_secret_matches(const char *secret, const char *offered);

#endif
