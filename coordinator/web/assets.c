#include "coordinator/web/assets.h"

#include <string.h>

#include "base/array.h"

#ifndef CHART_JS
#define CHART_JS "/dev/null"
#endif

#define PAGE "dashboards/page/"
#define SCRIPT(X, name) X(name##_js, "/" #name ".js", PAGE #name ".js", "text/javascript")

/* Each is a symbol, its path in the page's address, its file and its type. */
#define ASSETS(X)                                                                                  \
    X(index_html, "/", PAGE "index.html", "text/html; charset=utf-8")                              \
    X(style_css, "/style.css", PAGE "style.css", "text/css")                                       \
    X(icon_svg, "/icon.svg", PAGE "icon.svg", "image/svg+xml")                                     \
    X(library_js, "/chart.min.js", CHART_JS, "text/javascript")                                    \
    SCRIPT(X, api)                                                                                 \
    SCRIPT(X, axes)                                                                                \
    SCRIPT(X, board)                                                                               \
    SCRIPT(X, chart)                                                                               \
    SCRIPT(X, compare)                                                                             \
    SCRIPT(X, curves)                                                                              \
    SCRIPT(X, dom)                                                                                 \
    SCRIPT(X, format)                                                                              \
    SCRIPT(X, list)                                                                                \
    SCRIPT(X, main)                                                                                \
    SCRIPT(X, named)                                                                               \
    SCRIPT(X, panels)                                                                              \
    SCRIPT(X, run)                                                                                 \
    SCRIPT(X, widgets)

#define EMBED(symbol, path, file, type)                                                            \
    __asm__(".pushsection .rodata\n" #symbol ": .incbin \"" file "\"\n" #symbol "_end:\n"          \
            ".popsection");                                                                        \
    extern const char(symbol)[] __attribute__((visibility("hidden")));                             \
    extern const char symbol##_end[] __attribute__((visibility("hidden")));
#define LIST(symbol, path, file, type) {path, type, symbol, symbol##_end},

ASSETS(EMBED)

static const bt_asset assets[] = {ASSETS(LIST)};

const bt_asset *bt_asset_find(const char *path)
{
    for (size_t i = 0; i < BT_COUNT(assets); i++)
        if (strcmp(assets[i].path, path) == 0)
            return &assets[i];
    return NULL;
}
