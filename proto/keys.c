#include "proto/keys.h"

#include <string.h>
#include <sys/random.h>
#include <zmq.h>

enum { Z85_BYTES = 41 };

static const char digits[] = "0123456789abcdef";

static bt_key encode(const uint8_t bytes[BT_KEY_BYTES])
{
    bt_key key = {""};
    for (int i = 0; i < BT_KEY_BYTES; i++) {
        key.text[2 * i] = digits[bytes[i] >> 4];
        key.text[2 * i + 1] = digits[bytes[i] & 15];
    }
    return key;
}

bool bt_key_decode(const char *text, uint8_t bytes[BT_KEY_BYTES])
{
    size_t length = strspn(text, digits);
    if (text[length] || length != 2 * (size_t)BT_KEY_BYTES)
        return false;
    for (int i = 0; i < BT_KEY_BYTES; i++, text += 2)
        bytes[i] = (strchr(digits, text[0]) - digits) << 4 | (strchr(digits, text[1]) - digits);
    return true;
}

bt_status bt_key_generate(bt_key *key, bt_error *err)
{
    uint8_t bytes[BT_KEY_BYTES];
    if (getrandom(bytes, sizeof bytes, 0) != sizeof bytes)
        return BT_FAIL(err, BT_FAILED, "cannot get random numbers: %m");
    *key = encode(bytes);
    return BT_OK;
}

bt_key bt_key_public(const char *private_key)
{
    uint8_t bytes[BT_KEY_BYTES];
    char private_z85[Z85_BYTES], public_z85[Z85_BYTES];
    bool derived =
        bt_key_decode(private_key, bytes) && zmq_z85_encode(private_z85, bytes, sizeof bytes) &&
        zmq_curve_public(public_z85, private_z85) == 0 && zmq_z85_decode(bytes, public_z85);
    return derived ? encode(bytes) : (bt_key){""};
}

bool bt_secret_matches(const char *secret, const char *offered)
{
    size_t length = strlen(secret);
    if (length == 0 || strlen(offered) != length)
        return false;
    volatile unsigned char difference = 0;
    for (size_t i = 0; i < length; i++)
        difference |= secret[i] ^ offered[i];
    return difference == 0;
}
