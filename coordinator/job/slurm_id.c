#include "coordinator/job/slurm_id.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/files.h"
#include "base/nfs.h"

static const char NAME_CHARACTERS[] =
    "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_.-";

static bt_path link_path(const char *folder)
{
    return bt_path_format("%s/slurm-id", folder);
}

bt_slurm_id bt_slurm_id_number(bt_slurm_id id)
{
    id.text[strcspn(id.text, ";")] = '\0';
    return id;
}

const char *bt_slurm_id_cluster(const char *text)
{
    const char *separator = strchr(text, ';');
    return separator ? separator + 1 : "";
}

bool bt_slurm_is_same_job(const char *id, const char *other)
{
    size_t length = strcspn(id, ";");
    return length == strcspn(other, ";") && strncmp(id, other, length) == 0;
}

bt_slurm_id bt_slurm_id_of(const char *text)
{
    bt_slurm_id id = {""};
    size_t length = text ? strspn(text, "0123456789_") : 0;
    size_t cluster = length && text[length] == ';' ? strspn(text + length + 1, NAME_CHARACTERS) : 0;
    if (length)
        memcpy(id.text, text, BT_MIN(length + (cluster ? 1 + cluster : 0), sizeof id.text - 1));
    return id;
}

/* The id is the target of a symbolic link, which is made whole and only once, on NFS too. */
bt_slurm_id bt_slurm_id_read(const char *folder)
{
    bt_slurm_id id = {""};
    bt_nfs_revalidate(folder);
    return readlink(link_path(folder).text, id.text, sizeof id.text - 1) > 0 ? id
                                                                             : (bt_slurm_id){""};
}

void bt_slurm_id_forget(const char *folder)
{
    unlink(link_path(folder).text);
}

bool bt_slurm_id_claim(const char *folder, bt_slurm_id id, bt_slurm_id predecessor)
{
    bt_path path = link_path(folder), temporary = bt_path_format("%s.%s", path.text, id.text);
    if (symlink(id.text, path.text) != 0 && *predecessor.text &&
        bt_slurm_is_same_job(bt_slurm_id_read(folder).text, predecessor.text) &&
        (symlink(id.text, temporary.text) == 0 || errno == EEXIST))
        rename(temporary.text, path.text);
    return bt_slurm_is_same_job(bt_slurm_id_read(folder).text, id.text);
}
