// With no argument, lists the cases. With a name, runs that case and prints its error codes and
// values.
#include "api.cuh"
#include "faulty.cuh"
#include "textures.cuh"
#include "valid.cuh"

int main(int argc, char **argv) {
  setvbuf(stdout, nullptr, _IONBF, 0);
  if (argc < 2)
    for (auto &entry : cases) puts(entry.first.c_str());
  else {
    cases.at(argv[1])();
    puts("");
  }
}
