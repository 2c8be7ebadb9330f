// horovodrun runs the hvdrun beside it, which can tell by its argv[0]. A wheel cannot hold a link.
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char** argv) {
  static char name[] = "horovodrun";
  static char path[PATH_MAX + sizeof "hvdrun"];
  if (argc > 0 && readlink("/proc/self/exe", path, PATH_MAX - 1) > 0) {
    memcpy(strrchr(path, '/') + 1, "hvdrun", sizeof "hvdrun");
    argv[0] = name;
    execv(path, argv);
  }
  perror("horovodrun: cannot run the hvdrun that should be beside it");
  return 125;
}
