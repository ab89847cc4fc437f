#include "coordinator/daemon/access.h"

#include <string.h>
#include <unistd.h>

#include "coordinator/daemon/munge.h"
#include "coordinator/job/job.h"

static bt_status identify(const Bt__Lease *lease, const bt_peer *peer, const char *credential,
                          int64_t *uid, bt_error *err)
{
    *uid = peer->uid;
    /* Only this account can read the lease. */
    if (*uid < 0 && bt_secret_matches(lease->secret, credential))
        *uid = geteuid();
    if (*uid >= 0)
        return BT_OK;
    if (!*credential)
        return BT_FAIL(err, BT_BAD_INPUT, "a request over TCP needs a credential");
    return bt_munge_check(credential, bt_address_key(lease->network_address), uid, err);
}

bt_status bt_access_check(const bt_coordinator_settings *settings, const Bt__Lease *lease,
                          const bt_peer *peer, const char *credential, int64_t *uid, bt_error *err)
{
    BT_TRY(err, identify(lease, peer, credential, uid, err));
    if (*uid == geteuid())
        return BT_OK;
    bt_path name = bt_account_name(*uid);
    BT_EACH(allowed, settings->allow.list)
        if (strcmp(*allowed, name.text) == 0)
            return BT_OK;
    return BT_FAIL(err, BT_BAD_INPUT,
                   "the account %s may not use this coordinator; ask %s to add it to "
                   "coordinator.allow, or unset BT_COORDINATOR to use your own",
                   name.text, bt_account_name(geteuid()).text);
}
