# shellcheck shell=bash
# Where the programs in frameworks/ and their libraries are kept, and how `setup` builds them.
# shellcheck disable=SC2154  # common.sh sets the variables.

frameworks=$testbed/frameworks
# What every Java program is compiled with.
shared_java=("$testbed/java/common/Json.java" "$frameworks"/java/{Call,Options,Plan}.java)

# python_home LIST: a virtual environment serves only the Python that made it.
python_home() { echo "$cache/python-$(python3 -VV | fingerprint - "$frameworks/python/$1.txt")"; }
nestjs_home() { echo "$cache/nestjs-$(fingerprint "$frameworks/nestjs/package-lock.json")"; }
framework_jars() { echo "$cache/framework-jars-$(fingerprint "$frameworks/java/pom.xml")"; }
framework_classes() { echo "$cache/framework-classes-$(fingerprint "${shared_java[@]}" "$frameworks"/java/*)"; }
quarkus_home() { echo "$cache/quarkus-$(fingerprint "${shared_java[@]}" "$frameworks"/quarkus/*)"; }

# Debian ships the module that puts pip into a virtual environment separately.
has_python() { python3 -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))'; }
has_python_headers() { [[ -f $(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]]; }
has_node() { at_least 20 0 "$(node --version)" && command -v npm; }

need_python() { need "Python 3.11 or later" python3-venv python3 python has_python; }

# install_python LIST. The environment is moved afterwards, so its programs run by `python -m`.
install_python() {
  quietly python3 -m venv .
  quietly bin/python -m pip install --no-deps --no-compile --requirement "$frameworks/python/$1.txt"
}

install_nestjs() {
  cp "$frameworks"/nestjs/package{,-lock}.json .
  quietly npm ci --ignore-scripts --no-audit --no-fund
}

compile_frameworks() {
  compile "$(framework_jars)/*" . "$testbed/java/common/Json.java" "$frameworks"/java/*.java
}

build_quarkus() {
  mkdir -p src/main/{java,resources}
  cp "$frameworks/quarkus/pom.xml" .
  cp "${shared_java[@]}" "$frameworks"/quarkus/*.java src/main/java
  cp "$frameworks/quarkus/application.properties" src/main/resources
  maven package
}
