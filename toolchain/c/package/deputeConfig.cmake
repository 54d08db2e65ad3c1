# Defines depute::depute, the shared library, and depute::static. Both are found relative to this file.
if(TARGET depute::depute)
  return()
endif()
get_filename_component(_depute_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
include(CMakeFindDependencyMacro)
find_dependency(Threads)

add_library(depute::depute SHARED IMPORTED)
set_target_properties(depute::depute PROPERTIES
  IMPORTED_LOCATION "${_depute_prefix}/lib/libdepute.so"
  IMPORTED_NO_SONAME TRUE
  INTERFACE_INCLUDE_DIRECTORIES "${_depute_prefix}/include")

add_library(depute::static STATIC IMPORTED)
set_target_properties(depute::static PROPERTIES
  IMPORTED_LOCATION "${_depute_prefix}/lib/libdepute.a"
  INTERFACE_INCLUDE_DIRECTORIES "${_depute_prefix}/include"
  INTERFACE_LINK_LIBRARIES "Threads::Threads;${CMAKE_DL_LIBS};m")
