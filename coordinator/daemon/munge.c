#include "coordinator/daemon/munge.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

/* From munge.h, whose interface has been the same since libmunge.so.2. */
enum { MUNGE_SUCCESS = 0, MUNGE_OPT_SOCKET = 8 };

typedef struct {
    void *context;
    void (*destroy)(void *context);
    int (*encode)(char **credential, void *context, const void *payload, int size);
    int (*decode)(const char *credential, void *context, void **payload, int *size, uid_t *uid,
                  gid_t *gid);
    const char *(*explain)(int result);
} munge;

static bt_status open_munge(munge *m, bt_error *err)
{
    void *library = dlopen("libmunge.so.2", RTLD_NOW);
    if (!library)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "another machine can know your account only through MUNGE: %s", dlerror());
    void *(*create)(void) = dlsym(library, "munge_ctx_create");
    int (*set)(void *context, int option, ...) = dlsym(library, "munge_ctx_set");
    *m = (munge){create(), dlsym(library, "munge_ctx_destroy"), dlsym(library, "munge_encode"),
                 dlsym(library, "munge_decode"), dlsym(library, "munge_strerror")};
    if (!m->context)
        return BT_OUT_OF_MEMORY(err);
    const char *socket = getenv("BT_MUNGE_SOCKET");
    if (socket && *socket)
        set(m->context, MUNGE_OPT_SOCKET, socket);
    return BT_OK;
}

bt_status bt_munge_sign(const char *audience, bt_path *credential, bt_error *err)
{
    munge m;
    BT_TRY(err, open_munge(&m, err));
    char *text = NULL;
    int result = m.encode(&text, m.context, audience, (int)strlen(audience));
    m.destroy(m.context);
    if (result != MUNGE_SUCCESS)
        return BT_FAIL(err, BT_FAILED, "MUNGE cannot make a credential: %s; is munged running?",
                       m.explain(result));
    *credential = bt_path_format("%s", text);
    free(text);
    return BT_OK;
}

bt_status bt_munge_check(const char *credential, const char *audience, int64_t *uid, bt_error *err)
{
    munge m;
    BT_TRY(err, open_munge(&m, err));
    void *payload = NULL;
    int size = 0;
    uid_t account = 0;
    /* A replayed or expired credential fills these in too. */
    int result = m.decode(credential, m.context, &payload, &size, &account, NULL);
    bool is_for_us =
        payload && (size_t)size == strlen(audience) && !memcmp(payload, audience, size);
    m.destroy(m.context);
    free(payload);
    if (result != MUNGE_SUCCESS || !is_for_us)
        return BT_FAIL(err, BT_BAD_INPUT, "the coordinator cannot tell who you are: %s",
                       result == MUNGE_SUCCESS ? "the credential is for another"
                                               : m.explain(result));
    *uid = account;
    return BT_OK;
}
