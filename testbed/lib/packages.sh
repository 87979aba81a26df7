# shellcheck shell=bash
# Installs missing programs with the system's package manager.

# install_package DESCRIPTION APT DNF BREW
install_package() {
  local as_root=(env) command
  ((EUID == 0)) || as_root=(sudo)
  if command -v apt-get >/dev/null; then
    # A fresh image has no package lists. One unreachable source should not stop the install.
    command="apt-get update -qq; DEBIAN_FRONTEND=noninteractive apt-get install -qq -y $2"
  elif command -v dnf >/dev/null; then
    command="dnf install -q -y $3"
  elif command -v brew >/dev/null; then
    command="brew install $4"
    as_root=(env)
  else
    die "install $1 and put it on the PATH (apt-get: $2, dnf: $3, brew: $4)"
  fi
  command -v "${as_root[0]}" >/dev/null || die "$1 is missing; as root, run: $command"
  echo "setup: installing $1"
  "${as_root[@]}" sh -c "$command" || die "could not install $1; this failed: $command"
  hash -r
}

# need DESCRIPTION APT DNF BREW CHECK...: installs the package unless CHECK succeeds.
need() {
  local check=("${@:5}")
  "${check[@]}" >/dev/null 2>&1 && return
  (
    lock packages
    "${check[@]}" >/dev/null 2>&1 || install_package "${@:1:4}"
  )
  hash -r
  "${check[@]}" >/dev/null 2>&1 || die "the PATH still lacks $1; install it, or put it first"
}

# unpack_packages NAME...: Debian's, into the working directory, which needs no root and starts no
# service. Releases split a program in different ways, so only the first name must exist.
unpack_packages() {
  local name apt=(-qq -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD/lists" -o APT::Sandbox::User=root)
  mkdir -p lists/partial
  # One unreachable source should not stop the download.
  apt-get "${apt[@]}" update || true
  for name; do
    if [[ $name == "$1" ]] || apt-cache "${apt[@]}" show "$name" 2>/dev/null | grep '^Filename:' >/dev/null; then
      apt-get "${apt[@]}" download "$name" || die "could not download $name"
      dpkg-deb --extract "$name"_*.deb .
    fi
  done
  rm -r lists ./*.deb
}

# at_least MAJOR MINOR TEXT: whether the first version number in TEXT is that recent.
at_least() {
  [[ $3 =~ ([0-9]+)(\.([0-9]+))? ]] || return 1
  ((BASH_REMATCH[1] > $1 || (BASH_REMATCH[1] == $1 && ${BASH_REMATCH[3]:-0} >= $2)))
}
