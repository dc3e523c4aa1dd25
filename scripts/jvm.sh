# Shared by scripts/kafka and scripts/debezium: downloads jars into .kafka, and holds the options of their JVMs.
kafka_version=4.1.0
home=$(cd "$(dirname "$0")/.." && pwd)/.kafka
java=(java -Xmx512m -XX:+UseSerialGC -XX:TieredStopAtLevel=1 -Djava.net.preferIPv4Stack=true
    -Dorg.slf4j.simpleLogger.defaultLogLevel=warn)

require_program() {
    command -v "$1" >/dev/null || { echo "$0: $1 is not on the PATH. Install $2." >&2; exit 2; }
}

print_dependencies() {
    local group artifact version
    printf '%s\n' "$@" | while IFS=: read -r group artifact version; do
        echo "<dependency><groupId>$group</groupId><artifactId>$artifact</artifactId><version>$version</version></dependency>"
    done
}

# fetch_jars DIRECTORY GROUP:ARTIFACT:VERSION...
fetch_jars() {
    local directory=$1 work
    require_program java "Java 17 or later"
    [[ -d $directory ]] && return
    require_program mvn Maven
    mkdir -p "$home"
    work=$(mktemp -d "$home/fetch.XXXXXX")
    cat >"$work/pom.xml" <<END
<project>
  <modelVersion>4.0.0</modelVersion><groupId>warmstart</groupId><artifactId>jars</artifactId><version>1</version>
  <dependencies>$(print_dependencies "${@:2}" org.slf4j:slf4j-simple:1.7.36)</dependencies>
</project>
END
    mvn --batch-mode --quiet --file "$work/pom.xml" dependency:copy-dependencies \
        -DoutputDirectory="$work/${directory##*/}" >&2 </dev/null || { rm -rf "$work"; exit 1; }
    mv "$work/${directory##*/}" "$home/" 2>/dev/null || [[ -d $directory ]] # another run may have finished first
    rm -rf "$work"
}
