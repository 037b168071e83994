# A user's project in one language, which test_install.py chooses, with the targets to link.
cmake_minimum_required(VERSION 3.19)
project(consumer LANGUAGES ${LANGUAGE})

find_package(lockstep ${WANTED_VERSION} REQUIRED COMPONENTS ${TARGETS})
# Two parts of one project may both ask for it.
find_package(lockstep REQUIRED)

foreach(target IN LISTS TARGETS)
  add_executable(with_${target} ${SOURCE})
  target_link_libraries(with_${target} PRIVATE lockstep::${target})
endforeach()
