# shellcheck shell=bash
# Follows a Dockerfile without a container engine. Each stage is the folder STAGES/NAME, and the
# last is called "final". RUN uses this machine's tools instead of the base image's.

# instructions DOCKERFILE STAGE: those of the stage that it builds on, if any, and then its own.
# shellcheck disable=SC2094  # The file is only read.
instructions() {
  local keyword rest stage=''
  while read -r keyword rest; do
    if [[ $keyword == FROM ]]; then
      [[ $rest == *' AS '* ]] && stage=${rest##* AS } || stage=final
      [[ $stage != "$2" ]] || instructions "$1" "${rest%% *}"
    elif [[ $stage == "$2" && -n $keyword && $keyword != '#'* ]]; then
      echo "$keyword $rest"
    fi
  done <"$1"
}

# image_setting DOCKERFILE KEYWORD: what follows it in the last stage, a line for each time.
image_setting() {
  instructions "$1" final | sed -n "s/^$2 //p"
}

# make_context CHECKOUT DIR: what .dockerignore lets through, which it does by naming paths.
make_context() {
  mkdir -p "$2"
  sed -n 's/^!//p' "$1/.dockerignore" | tar -C "$1" --files-from - -c | tar -C "$2" --no-same-owner -x
}

# copy_step CONTEXT STAGES ROOT WORKDIR ARGUMENT...
copy_step() {
  local from=$1 stages=$2 root=$3 workdir=$4 owner='' kept=mode,timestamps source target=${!#}
  shift 4
  while [[ $1 == --* ]]; do
    case $1 in
      # BuildKit keeps a file capability from stage to stage.
      --from=*) from=$stages/${1#*=} kept+=,xattr ;;
      --chown=*) owner=${1#*=} ;;
      *) die "COPY $1 is not understood" ;;
    esac
    shift
  done
  [[ $target == /* ]] || target=$workdir/$target
  for source in "${@:1:$#-1}"; do
    # A folder's contents are copied, and not the folder.
    [[ ! -d $from/$source ]] || source+=/.
    mkdir -p "$root${target%/*}"
    cp -R --preserve="$kept" "$from/$source" "$root$target"
  done
  [[ -z $owner ]] || chown -R "$owner" "$root$target"
}

# follow_stage DOCKERFILE STAGE CONTEXT STAGES
follow_stage() {
  local root=$4/$2 workdir=/ keyword rest words
  mkdir -p "$root"
  while read -r keyword rest; do
    case $keyword in
      WORKDIR) workdir=$rest && mkdir -p "$root$workdir" ;;
      COPY)
        read -r -a words <<<"$rest"
        copy_step "$3" "$4" "$root" "$workdir" "${words[@]}"
        ;;
      RUN) (cd "$root$workdir" && sh -c "$rest" </dev/null) || die "this step failed: $rest" ;;
      *)
        # The rest say how the image is run, which image_setting reads.
        [[ $2 =~ ^(final|wire)$ && $keyword =~ ^(CMD|ENTRYPOINT|ENV|EXPOSE|HEALTHCHECK|LABEL|USER|VOLUME)$ ]] ||
          die "$keyword is not understood in the stage $2 of $1"
        ;;
    esac
  done < <(instructions "$1" "$2")
}
