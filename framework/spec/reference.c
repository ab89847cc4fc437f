#include "spec/reference.h"

#include <string.h>

#include "base/files.h"
#include "spec/fields.h"
#include "spec/registry.h"
#include "spec/types.h"

static const char header[] = "| key | meaning | values | default | on resume |\n"
                             "|---|---|---|---|---|\n";

/* A key of the table or a field, as the help shows it. */
typedef struct {
    bt_spec_key key;
    const bt_field *field;
} entry;

typedef void entry_writer(const entry *e, FILE *out);

static int section_length(const bt_spec_key *key)
{
    return (int)(bt_spec_leaf(key->name) - key->name - 1);
}

static void describe(const entry *e, FILE *out)
{
    if (e->field)
        bt_field_describe(e->field, out);
    else
        bt_spec_describe(&e->key, out);
}

static void write_field(const bt_open_section *section, const bt_field *field, entry_writer *write,
                        FILE *out)
{
    if (!field->help)
        return;
    bt_path name = bt_path_format("%s.%s", section->name, bt_field_spec_key(field));
    const char *other = field->spec_key ? field->name : field->alias;
    bt_path help = other ? bt_path_format("%s Also `%s`.", field->help, other)
                         : bt_path_format("%s", field->help);
    const entry e = {{name.text, .help = help.text,
                      .fallback = field->flags & BT_FIELD_AUTO ? "auto" : field->fallback,
                      .derived = field->derived, .choices = field->choices,
                      .change = bt_field_change(section, field)},
                     field};
    write(&e, out);
}

/* Those of the section's first component, which is the usual one. */
static void write_usual_fields(const bt_spec_key *key, entry_writer *write, FILE *out)
{
    const bt_open_section *section = bt_open_section_of(key->name);
    if (!section || strcmp(key->name, section->selector) != 0)
        return;
    bt_field_list fields = {.count = 0};
    if (key->names == bt_family_name)
        bt_field_list_add(&fields, bt_family_find(BT_LIBRARY_FAMILY)->fields[0]);
    else
        bt_open_section_fields(section, key->names(0), &fields);
    for (size_t i = 0; i < fields.count; i++)
        write_field(section, &fields.items[i], write, out);
}

static void write_template_entry(const entry *e, FILE *out)
{
    const bt_spec_key *key = &e->key;
    const char *leaf = bt_spec_leaf(key->name), *indent = leaf == key->name ? "" : "  ";
    const char *value = key->example ? key->example : key->fallback ? key->fallback : "";
    if (key->example && !*key->example)
        value = key->names(0);
    int width = fprintf(out, "%s%s%s: %s", indent, key->example ? "" : "# ", leaf, value);
    fprintf(out, "%*s# %s", BT_MAX(26 - width, 1), "", key->help);
    if (key->choices || key->names) {
        fprintf(out, "\n%26s#   ", "");
        describe(e, out);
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
        if (!key->hidden)
            write_template_entry(&(entry){*key, NULL}, out);
        write_usual_fields(key, write_template_entry, out);
    }
}

static void write_row(const entry *e, FILE *out)
{
    static const char *const on_resume[] = {
        [BT_CHANGE_FREE] = "",
        [BT_CHANGE_NEEDS_LEAVE] = "guarded",
        [BT_CHANGE_REFUSED] = "fixed",
    };
    const bt_spec_key *key = &e->key;
    fprintf(out, "| `%s` | %s | ", bt_spec_leaf(key->name), key->help);
    describe(e, out);
    if (key->fallback)
        fprintf(out, " | `%s`", key->fallback);
    else
        fprintf(out, " | %s", key->required ? "**required**" : key->derived ? key->derived : "");
    fprintf(out, " | %s |\n", on_resume[key->change]);
}

static bool has_table(const bt_family *family, const bt_field *table)
{
    for (int i = 0; i < BT_FAMILY_TABLES; i++)
        if (family->fields[i] == table)
            return true;
    return false;
}

static void write_table(const bt_open_section *section, const char *owners, const bt_field *table,
                        FILE *out)
{
    bool begun = false;
    for (const bt_field *field = table; field && field->name; field++) {
        if (field->help && !begun)
            fprintf(out, "\n#### %s keys of %s\n\n%s", section->name, owners, header);
        begun |= field->help != NULL;
        write_field(section, field, write_row, out);
    }
}

/* Each table comes once, under the names of all the families that have it. */
static void write_family_tables(FILE *out)
{
    const bt_field *usual = bt_family_find(BT_LIBRARY_FAMILY)->fields[0];
    for (size_t i = 0; bt_families[i]; i++) {
        for (int t = BT_FAMILY_TABLES; t-- > 0;) {
            const bt_field *table = bt_families[i]->fields[t];
            bt_path owners = {""};
            bool is_new = table && table != usual;
            for (size_t j = 0; is_new && bt_families[j]; j++) {
                if (!has_table(bt_families[j], table))
                    continue;
                is_new = j >= i;
                owners = bt_path_format("%s%s%s", owners.text, *owners.text ? ", " : "",
                                        bt_families[j]->name);
            }
            if (is_new)
                write_table(bt_open_section_of("model."), owners.text, table, out);
        }
    }
}

void bt_spec_write_reference(FILE *out)
{
    fputs(header, out);
    for (const bt_spec_key *key = bt_spec_keys; key < bt_spec_keys + bt_spec_key_count; key++) {
        if (bt_spec_key_opens_section(key))
            fprintf(out, "\n### %.*s\n\n%s", section_length(key), key->name, header);
        write_row(&(entry){*key, NULL}, out);
        write_usual_fields(key, write_row, out);
    }
    fputs("\n### More keys, by family\n", out);
    write_family_tables(out);
    for (size_t i = 1; bt_objectives[i]; i++)
        write_table(bt_open_section_of("objective."), bt_objectives[i]->name,
                    bt_objectives[i]->fields, out);
    for (size_t i = 1; bt_optimizers[i]; i++)
        write_table(bt_open_section_of("optimizer."), bt_optimizers[i]->name,
                    bt_optimizers[i]->fields, out);
}
