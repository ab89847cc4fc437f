#include "coordinator/cli/command.h"

int main(int argc, char **argv)
{
    return bt_command_main(argc > 1 ? argv[1] : NULL, argv + 2);
}
