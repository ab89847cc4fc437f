#include "coordinator/cli/command.h"

int main(int argc, char **argv)
{
    return bt_command_main(argv[1], argc - 1, argv + 1);
}
