# What `cmake --install` installs, and the .deb that `cpack` makes of it. The .deb holds the
# component `daemon` and no other. A wheel has the same files, under the environment's prefix.

include(GNUInstallDirs)

if(SKBUILD)
  set(prefix ${SKBUILD_DATA_DIR}/) # The programs are in the Python package.
else()
  set(prefix "")
  install(TARGETS lockstepd lockstep COMPONENT daemon)
endif()
set(manual ${prefix}${CMAKE_INSTALL_DOCDIR})
# protoc looks in include/ by itself. The copy beside the manual is what the manual links to.
foreach(folder ${prefix}${CMAKE_INSTALL_INCLUDEDIR} ${manual}/proto)
  install(DIRECTORY proto/lockstep DESTINATION ${folder} COMPONENT daemon
    FILES_MATCHING PATTERN *.proto)
endforeach()
install(DIRECTORY loaders/aoa/mappings DESTINATION ${prefix}${CMAKE_INSTALL_DATADIR}/lockstep
  COMPONENT daemon)
install(FILES README.md CHANGELOG.md DESTINATION ${manual} COMPONENT daemon)
install(DIRECTORY docs DESTINATION ${manual} COMPONENT daemon)

set(CPACK_GENERATOR DEB)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR})
set(CPACK_PACKAGE_CONTACT "The Lockstep project" CACHE STRING "The .deb's Maintainer")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "gRPC server for mixture-of-experts language models")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
  "Serves checkpoints for reinforcement-learning rollouts, with the same bits\nunder any load.")
# Otherwise the folders take their mode from the builder's umask.
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)

# CPack heeds the list of components only when it packages by component.
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_COMPONENTS_ALL daemon)
set(CPACK_DEBIAN_DAEMON_PACKAGE_NAME lockstep)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
include(CPack)
