/* An NFS client remembers for up to a minute that a name was missing, or which file it led to. Call
 * one of these before looking up a name that another host may have made, removed or replaced. Both
 * leave errno alone, and are cheap enough to poll with. bt_path_refresh() also revalidates every
 * folder on the way, for a path whose folders may be new too. */
#ifndef BT_BASE_NFS_H
#define BT_BASE_NFS_H

void bt_nfs_revalidate(const char *folder);
void bt_nfs_revalidate_parent(const char *path);

#endif
