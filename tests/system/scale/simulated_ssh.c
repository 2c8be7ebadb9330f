/* simulated_ssh SOCKET...  HOST sh
 *
 * Stands where ssh would: one process for each host, which lives as long as its link. It passes the
 * launcher's socket on to one of the simulated_agents that listen at the abstract names SOCKET. */
#include <poll.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static int pass_input_to(const char* name) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  const int length = snprintf(&address.sun_path[1], sizeof address.sun_path - 1, "%s", name);
  const socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
  const int simulator = socket(AF_UNIX, SOCK_STREAM, 0);
  if (simulator < 0 || connect(simulator, (struct sockaddr*)&address, size) != 0) return -1;

  const int input = STDIN_FILENO;
  char byte = 0;
  struct iovec data = {&byte, 1};
  _Alignas(struct cmsghdr) char room[CMSG_SPACE(sizeof input)] = {0};
  struct msghdr message = {
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = room, .msg_controllen = sizeof room};
  struct cmsghdr* rights = CMSG_FIRSTHDR(&message);
  rights->cmsg_len = CMSG_LEN(sizeof input);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  memcpy(CMSG_DATA(rights), &input, sizeof input);
  return sendmsg(simulator, &message, 0) == 1 ? close(simulator) : -1;
}

int main(int argc, char** argv) {
  if (argc < 4) return 2;
  /* The line for the remote shell. Nothing follows it until the agent has greeted. */
  char line[4096];
  for (ssize_t size = 0; size == 0 || line[size - 1] != '\n';) {
    size = read(STDIN_FILENO, line, sizeof line);
    if (size <= 0) return 1;
  }
  const char* host = argv[argc - 2];
  const long number = strtol(host + strcspn(host, "0123456789"), NULL, 10);
  if (pass_input_to(argv[1 + number % (argc - 3)]) != 0) {
    perror("cannot reach the simulated agents");
    return 1;
  }
  struct pollfd hang_up = {.fd = STDIN_FILENO};
  return poll(&hang_up, 1, -1) == 1 ? 0 : 1;
}
