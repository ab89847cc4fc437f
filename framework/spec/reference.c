#include "spec/reference.h"

#include "spec/types.h"

static int section_length(const bt_spec_key *key)
{
    return (int)(bt_spec_leaf(key->name) - key->name - 1);
}

static void write_template_key(const bt_spec_key *key, FILE *out)
{
    const char *leaf = bt_spec_leaf(key->name), *indent = leaf == key->name ? "" : "  ";
    const char *value = key->example ? key->example : key->fallback ? key->fallback : "";
    int width = fprintf(out, "%s%s%s: %s", indent, key->example ? "" : "# ", leaf, value);
    fprintf(out, "%*s# %s", BT_MAX(26 - width, 1), "", key->help);
    if (key->choices) {
        fprintf(out, "\n%26s#   ", "");
        bt_spec_describe(key, out);
    }
    if (key->derived)
        fprintf(out, "\n%26s#   default: %s", "", key->derived);
    fputc('\n', out);
}

void bt_spec_write_template(FILE *out)
{
    fputs("# A BluTrain job. Point data.train at your text, and run bt-submit on this file.\n"
          "# Paths are relative to this file. Keys in comments show their defaults.\n\n",
          out);
    for (const bt_spec_key *key = bt_spec_keys; key < bt_spec_keys + bt_spec_key_count; key++) {
        if (bt_spec_key_opens_section(key))
            fprintf(out, "\n%.*s:\n", section_length(key), key->name);
        write_template_key(key, out);
    }
}

static void write_reference_row(const bt_spec_key *key, FILE *out)
{
    static const char *const on_resume[] = {
        [BT_CHANGE_FREE] = "",
        [BT_CHANGE_NEEDS_LEAVE] = "guarded",
        [BT_CHANGE_REFUSED] = "fixed",
    };
    fprintf(out, "| `%s` | %s | ", bt_spec_leaf(key->name), key->help);
    bt_spec_describe(key, out);
    if (key->fallback)
        fprintf(out, " | `%s`", key->fallback);
    else
        fprintf(out, " | %s", key->required ? "**required**" : key->derived ? key->derived : "");
    fprintf(out, " | %s |\n", on_resume[key->change]);
}

void bt_spec_write_reference(FILE *out)
{
    static const char header[] = "| key | meaning | values | default | on resume |\n"
                                 "|---|---|---|---|---|\n";
    fputs(header, out);
    for (const bt_spec_key *key = bt_spec_keys; key < bt_spec_keys + bt_spec_key_count; key++) {
        if (bt_spec_key_opens_section(key))
            fprintf(out, "\n### %.*s\n\n%s", section_length(key), key->name, header);
        write_reference_row(key, out);
    }
}
