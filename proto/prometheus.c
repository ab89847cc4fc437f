#include "proto/prometheus.h"

#include <math.h>
#include <string.h>

#include "base/printable.h"

void bt_prometheus_family(bt_prometheus writer, const char *name, const char *type,
                          const char *help)
{
    const char *last_word = strrchr(name, '_');
    if (!type)
        type = last_word && strcmp(last_word, "_total") == 0 ? "counter" : "gauge";
    fprintf(writer.out, "# HELP %s%s %s\n# TYPE %s%s %s\n", writer.prefix, name, help,
            writer.prefix, name, type);
}

void bt_prometheus_sample(bt_prometheus writer, const char *name, const bt_label *labels,
                          double value)
{
    if (!isfinite(value))
        return;
    FILE *out = writer.out;
    fprintf(out, "%s%s", writer.prefix, name);
    for (const bt_label *label = labels; label && label->name; label++) {
        fprintf(out, "%c%s=\"", label == labels ? '{' : ',', label->name);
        bt_path line = bt_printable(label->value);
        for (const char *c = line.text; *c; fputc(*c++, out))
            if (*c == '"' || *c == '\\')
                fputc('\\', out);
        fputs(label[1].name ? "\"" : "\"}", out);
    }
    fprintf(out, " %.14g\n", value);
}
